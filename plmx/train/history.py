"""metrics.jsonl and TensorBoard."""

import json
import os
from pathlib import Path
from typing import Any

from plmx import files
from plmx.errors import Error
from plmx.train.board import Board

METRICS = "metrics.jsonl"


def _complete_lines(workdir: Path) -> list[tuple[str, dict[str, Any]]]:
  """Each line with its content. A crash may have cut the last one short."""
  path = workdir / METRICS
  lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
  try:
    return [(line, json.loads(line)) for line in lines if line.strip()]
  except json.JSONDecodeError as error:
    raise Error(f"{path} has a broken line: {error.doc[:80]!r}. Remove that line.") from None


def read_history(workdir: Path) -> list[dict[str, Any]]:
  return [record for _, record in _complete_lines(workdir)]


class History:
  """Continues after `step`. Later lines are from a run that died before saving, and are dropped."""

  def __init__(self, workdir: Path, step: int) -> None:
    self._path = workdir / METRICS
    kept = [line for line, record in _complete_lines(workdir) if step and record["step"] <= step]
    files.write_text(self._path, "".join(f"{line}\n" for line in kept))
    self._board = Board(workdir / "tensorboard", step + 1 if step else 0)

  def write(self, step: int, values: dict[str, float]) -> None:
    with open(self._path, "a", encoding="utf-8") as file:
      file.write(files.to_json({"step": step, **values}) + "\n")
      file.flush()
      os.fsync(file.fileno())  # A checkpoint must never be ahead of the history.
    self._board.write(step, values)
