"""`plmx sweep`: every combination of some settings, each for several seeds, one after another."""

import copy
import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from plmx import log
from plmx.config.flat import to_plain
from plmx.config.overrides import apply_flags
from plmx.config.validation import validate
from plmx.errors import Error
from plmx.train import run_folder
from plmx.train.comparison import Group, read_run
from plmx.train.comparison_page import write_comparison
from plmx.train.run import run

_VALUE = re.compile(r"(?:\([^)]*\)|\[[^\]]*\]|[^,])+")  # Commas in brackets separate nothing.
_UNSAFE = re.compile(r"[^\w.=,+-]")
_LONGEST_NAME = 120


class _Point(NamedTuple):
  settings: dict[str, Any]
  configs: dict[Path, Any]  # By each seed's folder.


def _axes(grid: Sequence[str]) -> dict[str, list[str]]:
  axes: dict[str, list[str]] = {}
  for axis in grid:
    key, _, text = axis.removeprefix("config.").partition("=")
    if key == "seed":
      raise Error("--grid cannot set seed. Give --seeds N, and --config.seed for the first.")
    if key in axes or not _VALUE.findall(text):
      raise Error(
        f"--grid {axis} has no values, or repeats a key. Write --grid KEY=A,B once a key."
      )
    axes[key] = _VALUE.findall(text)
  return axes


def _folder_name(settings: dict[str, Any]) -> str:
  """It follows from the values alone, so a sweep that gains values keeps its finished runs."""
  name = ",".join(f"{key}={value}" for key, value in sorted(settings.items()))
  safe = _UNSAFE.sub("_", name)[-_LONGEST_NAME:]
  return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _points(config: Any, grid: Sequence[str], seeds: int, workdir: Path) -> list[_Point]:
  """All are checked before any runs."""
  axes, points = _axes(grid), {}
  for texts in itertools.product(*axes.values()):
    changed = copy.deepcopy(config)
    apply_flags(changed, [f"--config.{key}={text}" for key, text in zip(axes, texts, strict=True)])
    settings = {key: to_plain(changed[key]) for key in axes}
    point = points[_folder_name(settings)] = _Point(settings, {})
    for seed in range(config.seed, config.seed + seeds):
      changed.seed = seed
      validate(changed)
      point.configs[workdir / _folder_name(settings) / f"seed_{seed}"] = copy.deepcopy(changed)
  return list(points.values())


def sweep(config: Any, grid: Sequence[str], seeds: int, workdir: Path) -> dict[str, Any]:
  if workdir.is_file() or (workdir / run_folder.CONFIG).exists():
    raise Error(f"{workdir} is a file or a single run. Choose another --workdir.")
  points, failures = _points(config, grid, seeds, workdir), []
  configs = {folder: one for point in points for folder, one in point.configs.items()}
  for number, (folder, one) in enumerate(configs.items(), 1):
    log.info(f"Run {number} of {len(configs)}: {folder}")
    try:
      run(one, folder)
    except Error as error:
      if number == 1 and not (folder / run_folder.CONFIG).exists():
        raise
      # One rate that diverges must not cost the night's other runs.
      log.warn(f"{folder} failed: {error}")
      failures.append((folder, error))
    jax.clear_caches()
  failed = {folder for folder, _ in failures}
  groups = [
    (point.settings, Group(runs))
    for point in points
    if (runs := [found for f in point.configs if f not in failed and (found := read_run(f))])
  ]
  page = workdir / "report.html"
  if groups:
    write_comparison([one for _, group in groups for one in group.runs], page)
  if failures:
    others = f" The others are compared in {page}." if groups else ""
    raise Error(
      f"{len(failures)} of {len(configs)} runs failed.{others} The first is {failures[0][0]}: "
      f"{failures[0][1]}"
    )
  if not groups:
    return {"groups": []}
  settings, best = max(groups, key=lambda pair: pair[1].merit)
  summaries = [group.summary(values) for values, group in groups]
  return {"metric": best.metric, "best": settings, "groups": summaries, "report": str(page)}
