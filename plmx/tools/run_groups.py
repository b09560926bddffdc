"""Scores of finished runs: over seeds, and over the tasks of GLUE, MRQA and BLURB."""

import dataclasses
import functools
import json
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plmx import files, log
from plmx.checkpoints import layout, run_record
from plmx.config.keys import all_settings
from plmx.errors import Error

_PATHS = ("data.path", "data.eval_path", "data.test_path", "data.tokenizer")


@dataclasses.dataclass(frozen=True)
class Run:
  folder: Path
  settings: dict[str, Any]
  fingerprints: Mapping[str, str | None]
  result: dict[str, Any]
  best_by: str | None = None

  @property
  def identity(self) -> str:
    """The same for runs that differ only in their seed, or in what a resumed run may change."""
    known = all_settings()
    fixed = {k: v for k, v in self.settings.items() if not (k in known and known[k].may_change)}
    return json.dumps([fixed | {"seed": None}, self.fingerprints], sort_keys=True)


def read_run(folder: Path) -> Run | None:
  """None if it has not finished."""
  record, result = run_record.read(folder), folder / layout.RESULT
  scores = files.read_object(result) if result.is_file() else {}
  if not record or not (scores.get("step") == record.config["steps"] or "stopped_early" in scores):
    return None
  return Run(folder, record.settings, record.fingerprints, scores, record.best_by)


def _run_folders(top: Path) -> Iterable[Path]:
  for folder, inner, names in os.walk(top):
    inner.sort()
    if layout.CONFIG in names:
      inner.clear()
      if files.read_object(Path(folder, layout.CONFIG)).get("format") == layout.FORMAT:
        yield Path(folder)


def find_runs(paths: Iterable[Path]) -> list[Run]:
  runs: dict[Path, Run] = {}
  for path in paths:
    if not (folders := list(_run_folders(path))):
      raise Error(f"{path} is no run folder and holds none. Give the --workdir of a run or sweep.")
    for folder in folders:
      if run := read_run(folder):
        runs[folder.resolve()] = run
      else:
        log.warn(f"{folder} has not finished, and is left out.")
  if not runs:
    raise Error("None of the runs has finished. Resume one, or open its own report.html.")
  return list(runs.values())


@dataclasses.dataclass(frozen=True)
class Group:
  """Runs of one setting."""

  runs: Sequence[Run]

  @property
  def settings(self) -> dict[str, Any]:
    return self.runs[0].settings

  @functools.cached_property
  def _values(self) -> dict[str, list[float]]:
    """A score that is not defined in one run is not defined for the group."""
    keys = dict.fromkeys(key for run in self.runs for key in run.result if "/" in key)
    found = {key: [run.result.get(key) for run in self.runs] for key in keys}
    return {key: [math.nan if v is None else v for v in values] for key, values in found.items()}

  @property
  def mean(self) -> dict[str, float]:
    return {key: statistics.fmean(values) for key, values in self._values.items()}

  @property
  def std(self) -> dict[str, float]:
    """The sample standard deviation, which one run does not have."""
    return {
      key: statistics.stdev(values) if len(values) > 1 and math.isfinite(sum(values)) else math.nan
      for key, values in self._values.items()
    }

  @property
  def metric(self) -> str:
    name = self.runs[0].best_by or self.settings.get("task.metric")
    return f"eval/{name if f'eval/{name}' in self.mean else 'loss'}"

  @property
  def merit(self) -> float:
    """Higher is better. It never looks at test scores."""
    return run_record.merit(self.metric, self.mean.get(self.metric))

  def summary(self, settings: dict[str, Any]) -> dict[str, Any]:
    folders = [str(run.folder) for run in self.runs]
    return {"settings": settings, "runs": folders, "mean": self.mean, "std": self.std}


def group_runs(runs: Iterable[Run]) -> list[Group]:
  groups: dict[str, list[Run]] = {}
  for run in runs:
    groups.setdefault(run.identity, []).append(run)
  return [Group(members) for members in groups.values()]


def differences(groups: Sequence[Group]) -> list[dict[str, Any]]:
  """Each group's values of the settings in which the groups differ."""
  known = all_settings()
  keys = [
    key
    for key in dict.fromkeys(key for group in groups for key in group.settings)
    if key != "seed" and (key in _PATHS or key not in known or not known[key].may_change)
    if len({repr(group.settings.get(key)) for group in groups}) > 1
  ]
  shown = [{key: group.settings.get(key) for key in keys} for group in groups]
  if len(set(map(repr, shown))) == len(groups):
    return shown
  # One path can have held other data or weights for each.
  hashes = [group.runs[0].fingerprints for group in groups]
  for key in dict.fromkeys(key for each in hashes for key in each):
    if len({each.get(key) for each in hashes}) > 1:
      for settings, each in zip(shown, hashes, strict=True):
        settings[f"{key} (content)"] = (each.get(key) or "")[:8] or None
  return shown


def _each(metric: str, *tasks: str) -> list[dict[str, str]]:
  return [{task: metric} for task in tasks]


# An average is the mean over parts, and a part the mean over its tasks, each by its own metric.
BENCHMARKS: dict[str, list[dict[str, str]]] = {
  "glue": [
    *_each("matthews", "cola"),
    *_each("f1", "mrpc", "qqp"),
    *_each("spearman", "stsb"),
    *_each("accuracy", "sst2", "mnli", "qnli", "rte"),
  ],
  "mrqa": _each("f1", "hotpotqa", "triviaqa", "searchqa", "naturalquestions", "newsqa", "squad"),
  "blurb": [
    dict.fromkeys(("bc5chem", "bc5disease", "ncbi", "bc2gm", "jnlpba"), "f1"),
    {"pico": "word_macro_f1"},
    dict.fromkeys(("chemprot", "ddi", "gad"), "f1"),
    {"biosses": "pearson"},
    {"hoc": "f1"},
    dict.fromkeys(("pubmedqa", "bioasq"), "accuracy"),
  ],
}
# Runs that differ in one of these do not belong in one average.
_CONDITIONS = ("init_from", "data.train_fraction", "data.distractors")


def _average(name: str, by_task: Mapping[str, Group]) -> dict[str, Any]:
  parts = BENCHMARKS[name]
  metrics = {task: metric for part in parts for task, metric in part.items()}
  # GLUE's test labels are hidden. Elsewhere, test and dev scores are never mixed.
  on_test = name != "glue" and all(f"test/{metrics[t]}" in g.mean for t, g in by_task.items())
  split = "test" if on_test else "eval"
  scores = {
    task: by_task[task].mean[f"{split}/{metric}"]
    for task, metric in metrics.items()
    if task in by_task and f"{split}/{metric}" in by_task[task].mean
  }
  missing = [task for task in metrics if task not in scores]
  means = (statistics.fmean(scores[task] for task in part) for part in parts)
  average = None if missing else statistics.fmean(means)
  return {"split": split, "average": average, "scores": scores, "missing": missing}


def averages(groups: Sequence[Group]) -> list[dict[str, Any]]:
  """For each benchmark and model. A task counts with its best setting on dev."""
  tables: dict[tuple, dict[str, Group]] = {}
  for group in sorted(groups, key=lambda group: group.merit):
    name, _, task = (group.settings.get("task.benchmark") or "").partition("/")
    if any(task in part for part in BENCHMARKS.get(name, ())) and group.settings["data.path"]:
      conditions = tuple(group.settings.get(key) for key in _CONDITIONS)
      tables.setdefault((name, *conditions), {})[task] = group
  return [
    {"benchmark": key[0], **dict(zip(_CONDITIONS, key[1:], strict=True)), **_average(key[0], found)}
    for key, found in sorted(tables.items(), key=lambda item: repr(item[0]))
  ]
