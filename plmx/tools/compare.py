"""`plmx compare`: methods pretrained on one corpus and token budget, then on the same tasks."""

import copy
import dataclasses
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from plmx import charts, log
from plmx.config.defaults import Config
from plmx.errors import Error
from plmx.tasks.base import Task
from plmx.tools.report import mean_and_spread, write_page
from plmx.tools.run_groups import Group, read_run
from plmx.train.history import read_history
from plmx.train.run import run
from plmx.train.trainer import make_task

_SAMPLED_STEPS = 16
_SHARED = ("data.path", "data.tokenizer")


@dataclasses.dataclass(frozen=True)
class _Entry:
  """One method's finished runs."""

  tokens_a_step: float
  history: list[dict[str, Any]]
  tasks: dict[str, Group]

  def figures(self, price: float | None) -> dict[str, Any]:
    rates = [line["tokens_per_second"] for line in self.history if "tokens_per_second" in line]
    steps, rate = self.history[-1]["step"], statistics.median(rates)
    hours = steps * self.tokens_a_step / rate / 3600
    figures = {"steps": steps, "tokens": round(steps * self.tokens_a_step)}
    return figures | {"tokens_per_second": rate, "hours": hours, "cost": price and hours * price}


def _budget(task: Task, tokens_a_row: float, tokens: int) -> tuple[int, float]:
  steps = read = 0
  while not steps or (read + task.rows_in(steps) / 2) * tokens_a_row < tokens:
    steps, read = steps + 1, read + task.rows_in(steps)
  return steps, read * tokens_a_row / steps


def _budgets(methods: Mapping[str, Any], tokens: int) -> dict[str, tuple[int, float]]:
  """The steps that read so many real tokens, and their mean number in a step.

  Also checks that the methods read the same text in the same pieces.
  """
  budgets, sources = {}, {}
  for name, config in methods.items():
    task = make_task(config)[0]
    rows = np.arange(task.rows_in(0))
    batches = (task.batch(step, rows) for step in range(_SAMPLED_STEPS))
    count = statistics.fmean(np.count_nonzero(b.get("segment_ids", 0)) for b in batches)
    sources[name], first = [task.fingerprints().get(key) for key in _SHARED], next(iter(methods))
    if not count:
      raise Error(f"{name} reads no tokens, so it cannot have a budget of them. Leave it out.")
    if sources[name] != sources[first]:
      raise Error(
        f"{first} and {name} would read other text or use another vocabulary. Give one corpus "
        "from `plmx prepare` as --config.data.path."
      )
    budgets[name] = _budget(task, count / len(rows), tokens)
  return budgets


def _finished(config: Config, folder: Path, **changes: Any) -> Any:
  config = copy.deepcopy(config)
  config.update(changes)
  log.info(f"Running {folder}")
  run(config, folder)
  jax.clear_caches()
  if not (finished := read_run(folder)):
    raise Error(f"{folder} has not finished. Unset stop_at_step.")
  return finished


def _scored_by(group: Group) -> str:
  """The test score, if the task has one."""
  tested = group.metric.replace("eval/", "test/")
  return tested if tested in group.mean else group.metric


def _page(entries: Mapping[str, _Entry], figures: Mapping[str, dict], seeds: int) -> str:
  first = next(iter(entries.values()))
  metrics = {task: _scored_by(group) for task, group in first.tasks.items()}
  scores = charts.grid(
    ["", *(f"{task}, {metric}" for task, metric in metrics.items())],
    (
      [n, *(mean_and_spread(e.tasks[t], m) for t, m in metrics.items())] for n, e in entries.items()
    ),
  )
  speeds = charts.grid(
    ["", "steps", "tokens", "tokens/s", "hours", "cost"],
    (
      [name, *(x and (f"{x:,.0f}" if x >= 100 else f"{x:.3g}") for x in own.values())]
      for name, own in figures.items()
    ),
  )
  plots = []
  for key in ("loss", "eval/loss"):
    curves = {
      name: [(line["step"] * e.tokens_a_step, line[key]) for line in e.history if key in line]
      for name, e in entries.items()
    }
    plots.append(charts.Plot(key, "tokens", {n: c for n, c in curves.items() if c}))
  return (
    f"<h2>Scores: mean ± standard deviation over {seeds} fine-tuning seeds</h2>{scores}"
    f"<h2>Pretraining, without compiling, evaluating and saving</h2>{speeds}<h2>Curves</h2>"
    f"<p>Each method has a loss of its own, so compare the shapes.</p>{charts.plotted(plots)}"
  )


def compare(
  methods: Mapping[str, Any],
  tasks: Mapping[str, Any],
  tokens: int,
  seeds: int,
  workdir: Path,
  price: float | None = None,
) -> dict[str, Any]:
  """`methods` and `tasks` are configs by name. `price` is of an hour on these devices."""
  entries = {}
  for name, (steps, count) in _budgets(methods, tokens).items():
    start = workdir / name / "start"
    _finished(methods[name], start, steps=steps)
    groups = {
      task: Group(
        [
          _finished(config, workdir / name / task / f"seed_{n}", init_from=str(start), seed=n)
          for n in range(config.seed, config.seed + seeds)
        ]
      )
      for task, config in tasks.items()
    }
    entries[name] = _Entry(count, read_history(start), groups)
  figures = {name: entry.figures(price) for name, entry in entries.items()}
  write_page(workdir / "report.html", _page(entries, figures, seeds))
  for name, entry in entries.items():
    figures[name]["tasks"] = {t: {"mean": g.mean, "std": g.std} for t, g in entry.tasks.items()}
  return {"methods": figures, "report": str(workdir / "report.html")}
