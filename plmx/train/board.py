"""Curves as a TensorBoard event file.

TensorBoard's own writer brings a web server with it, and tensorboardX imports PyTorch wherever that
is installed, as on Colab, which doubles the time of a run's imports.
"""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plmx.data.tensorflow_files import as_record, message_class

_Event = message_class(
  "Event",
  {
    "Value": {1: "string tag", 2: "oneof float simple_value"},
    "Summary": {1: "repeated Value value"},
    "SessionLog": {1: "int32 status"},
    "Event": {
      1: "double wall_time",
      2: "int64 step",
      3: "string file_version",
      5: "Summary summary",
      7: "SessionLog session_log",
    },
  },
)
_START = 1


class Board:
  """A new file in `folder`. TensorBoard hides what earlier ones hold from `first_step` on."""

  def __init__(self, folder: Path, first_step: int) -> None:
    folder.mkdir(exist_ok=True)
    self._path = folder / f"events.out.tfevents.{time.time():.6f}.plmx"  # They are read by name.
    self._append(file_version="brain.Event:2")
    self._append(step=first_step, session_log={"status": _START})

  def write(self, step: int, values: Mapping[str, float]) -> None:
    finite = [{"tag": name, "simple_value": x} for name, x in values.items() if math.isfinite(x)]
    self._append(step=step, summary={"value": finite})

  def _append(self, **fields: Any) -> None:
    with open(self._path, "ab") as file:
      file.write(as_record(_Event(wall_time=time.time(), **fields).SerializeToString()))
