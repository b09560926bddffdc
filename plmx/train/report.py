"""A run's report.html, drawn from the files in its folder.

As a program, this takes the folder, and the task's own plots as JSON on standard input. It imports
no JAX, so it starts quickly and asks for no device.
"""

import collections
import html
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import plmx
from plmx import charts, files, log
from plmx.charts import Plot
from plmx.checkpoints import layout, run_record
from plmx.train import history, summary

Columns = Mapping[str, np.ndarray]  # Each metric's steps and values, as [N, 2].
_LOWEST_PRIORITY = 19


def _columns(workdir: Path) -> Columns:
  numbers: dict[str, list[float]] = collections.defaultdict(list)  # Step, value, step, value...
  for _, record in history.complete_lines(workdir):
    step = record.pop("step")
    for key, value in record.items():
      if value is not None:
        numbers[key] += step, value
  return {key: np.reshape(values, (-1, 2)) for key, values in numbers.items()}


def _curves(columns: Columns) -> dict[str, Plot]:
  """Losses first, then what is evaluated. A value that is always 0 gets no plot."""
  curves: dict[str, dict[str, Any]] = collections.defaultdict(dict)
  for key, points in columns.items():
    label = charts.EVALUATION if key.startswith("eval/") else charts.TRAINING
    curves[key.removeprefix("eval/")][label] = points
  names = [name for name in curves if any(points[:, 1].any() for points in curves[name].values())]
  names.sort(key=lambda name: ("loss" not in name, charts.EVALUATION not in curves[name]))
  return {name: Plot(name, "step", curves[name]) for name in names}


def _change(name: str, columns: Columns, result: Mapping[str, Any]) -> charts.Figure:
  """From the earliest value. A run from random weights has that only on its first batch."""
  step = result.get("best_step", result["step"])
  after, note = summary.rounded(result[f"eval/{name}"]), f"held out, at step {step:,}"
  firsts = [columns[key][0] for key in (f"eval/{name}", name) if key in columns]
  first_step, before = min(firsts, key=lambda point: point[0], default=(step, None))
  if first_step >= step:
    return charts.Figure(name, after, note)
  is_held_out = f"eval/{name}" in columns and columns[f"eval/{name}"][0, 0] == first_step
  note += f"; before: {'' if is_held_out else 'in training, '}at step {int(first_step):,}"
  return charts.Figure(name, f"{summary.rounded(before)} → {after}", note)


def _figures(
  record: run_record.RunRecord, columns: Columns, result: Mapping[str, Any]
) -> Iterator[charts.Figure]:
  names = summary.main_scores(result, record.best_by)
  for name in dict.fromkeys([*names[:1], *({"loss"} & set(names))]):
    yield _change(name, columns, result)
  if "loss" not in names and "loss" in columns:
    first, last = map(summary.rounded, columns["loss"][[0, -1], 1])
    yield charts.Figure("loss", f"{first} → {last}", "in training")
  if names and (tested := result.get(f"test/{names[0]}")) is not None:
    yield charts.Figure(f"test {names[0]}", summary.rounded(tested), "scored once, at the end")
  if "step_seconds" not in columns:  # The first release logged none.
    return
  steps, seconds = columns["step_seconds"].T
  seconds = seconds * np.diff(steps, prepend=0)
  done = f"{int(steps[-1]):,} of {record.settings['steps']:,} steps"
  yield charts.Figure("time", summary.duration(seconds.sum()), f"{done}, without compiling")

  def mean(key: str) -> float:
    return float(np.average(columns[key][-len(steps) :, 1], weights=seconds))

  tokens, rows = mean("tokens_per_second"), mean("sequences_per_second")
  speed = f"{tokens:,.0f} tokens/s" if tokens else f"{rows:,.0f} rows/s"
  mfu = f", MFU {mean('mfu'):.0%}" if len(columns.get("mfu", ())) >= len(steps) else ""
  yield charts.Figure("speed", speed, record.devices + mfu)


def _verdict(record: run_record.RunRecord, columns: Columns, result: Mapping[str, Any]) -> str:
  """The first screen: what was trained on what, and whether it worked."""
  settings, about = record.settings, record.about
  words = (
    f"This run trains {summary.model(settings, about.get('parameters'))} on "
    f"{summary.data(settings)}: {summary.length(settings, about.get('train_rows'))}."
  )
  if "stopped_early" in result:
    words += f" It stopped early, at step {result['step']:,}."
  warnings = [result["warning"]] if "warning" in result else []
  if skipped := result.get("skipped_steps"):
    warnings.append(f"{skipped:,} step(s) were skipped, since their gradients were not finite.")
  return (
    f"<p>{html.escape(words)}</p>"
    + "".join(map(charts.warning, warnings))
    + charts.figures(_figures(record, columns, result))
  )


def write(workdir: Path, plots: Sequence[Plot]) -> None:
  path, record, columns = workdir / layout.RESULT, run_record.read(workdir), _columns(workdir)
  assert record
  result, curves = files.read_object(path) if path.exists() else {}, _curves(columns)
  names = dict.fromkeys(["loss", *summary.main_scores(result, record.best_by)[:2]])
  main = [curves.pop(name) for name in names if name in curves]
  body = (
    _verdict(record, columns, result)
    + charts.plotted([*main, *plots])
    + charts.folded("Every other curve", charts.plotted(curves.values()))
    + charts.folded("Every score", charts.table(result))
    + charts.folded("Settings", charts.table(record.settings))
  )
  files.write_text(workdir / layout.REPORT, charts.page(workdir.resolve().name, body))


def write_in_a_process(workdir: Path, plots: Sequence[Plot]) -> None:
  """A thread would hold the interpreter's lock, which the training loop needs for every step."""
  home = str(Path(plmx.__file__).parents[1])  # A checkout need not be installed.
  done = subprocess.run(
    [sys.executable, "-P", "-m", __name__, workdir.resolve()],
    input=json.dumps(plots, default=lambda numbers: np.asarray(numbers).tolist()).encode(),
    capture_output=True,
    env={
      **os.environ,
      "PYTHONPATH": os.pathsep.join(dict.fromkeys([*filter(None, sys.path), home])),
    },
    start_new_session=True,  # Ctrl-C is for the run.
  )
  if done.returncode:
    reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    log.warn(f"The report was not brought up to date ({reason or done.returncode}).")


if __name__ == "__main__":
  os.nice(_LOWEST_PRIORITY)
  write(Path(sys.argv[1]), [Plot(*plot) for plot in json.load(sys.stdin)])
