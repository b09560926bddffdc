"""A run's metrics.jsonl: the means that go into a line, and what its lines say about stopping."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from plmx import files
from plmx.checkpoints import layout
from plmx.checkpoints.run_record import merit
from plmx.errors import Error

_STATES = ("skipped_steps", "loss_scale")  # Of these, the latest value is logged.
_SUMS_FORMAT, _SUMS_VERSION = "unlogged sums", 1


def complete_lines(workdir: Path) -> Iterator[tuple[str, dict[str, Any]]]:
  """Each line of the history with its content. A crash may have cut the last one short."""
  path = workdir / layout.METRICS
  if not path.exists():
    return
  with open(path, encoding="utf-8") as file:
    for line in file:
      if not line.endswith("\n") or not line.strip():
        continue
      try:
        yield line, json.loads(line)
      except json.JSONDecodeError:
        raise Error(f"{path} has a broken line: {line[:-1][:80]!r}. Remove that line.") from None


def read_history(workdir: Path) -> list[dict[str, Any]]:
  return [record for _, record in complete_lines(workdir)]


class Interval:
  """The steps since the last line. A checkpoint keeps it, so that resuming changes no mean."""

  def __init__(self, stored: str = "") -> None:
    self._sums: dict[str, tuple[float, int]] = {}  # With the number of their terms.
    self._latest: Mapping[str, float] = {}
    if stored:
      record = json.loads(stored)
      files.check_version(record, Path(layout.UNLOGGED), _SUMS_FORMAT, _SUMS_VERSION)
      self._sums = record["sums"]

  def add(self, metrics: Mapping[str, float]) -> None:
    """A step that overflowed was skipped, so its values count for nothing."""
    self._latest = metrics
    for name, value in metrics.items():
      if name not in _STATES and math.isfinite(value):
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + value, count + 1

  def means(self) -> dict[str, float]:
    means = {name: total / count for name, (total, count) in self._sums.items()}
    return {name: means.get(name, value) for name, value in self._latest.items()}

  def stored(self) -> str:
    return json.dumps({"format": _SUMS_FORMAT, "format_version": _SUMS_VERSION, "sums": self._sums})


def evaluations_without_gain(workdir: Path, metric: str, step: int) -> int:
  """How many, up to `step`, have followed the first that reached the best score."""
  key = f"eval/{metric}"
  lines = (line for _, line in complete_lines(workdir) if key in line and line["step"] <= step)
  merits = [merit(metric, line[key]) for line in lines]
  return len(merits) - 1 - merits.index(max(merits)) if merits else 0
