"""What a run writes for people: metrics.jsonl, TensorBoard's files, the result and the report.

TensorBoard's own writer brings a web server with it, and tensorboardX imports PyTorch wherever that
is installed, as on Colab, which doubles the time of a run's imports.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from plmx import files, hosts, log
from plmx.charts import Plot
from plmx.checkpoints import layout
from plmx.checkpoints.run_folder import RunFolder
from plmx.data.tensorflow_files import as_record, message_class
from plmx.errors import Error
from plmx.train import history, report
from plmx.train.trackers import Callback

_SECONDS_BETWEEN_REPORTS = 120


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


class TensorBoardWriter:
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


class MetricWriter:
  """Continues a run's history after `step`. Every host has one, but only the leader's writes."""

  def __init__(self, workdir: RunFolder, step: int, callbacks: Sequence[Callback] = ()) -> None:
    self._workdir, self._reported_at, self._callbacks = workdir, time.monotonic(), callbacks
    self._is_leader, self._is_drawn = hosts.is_leader(), threading.Event()
    self._is_drawn.set()
    if not self._is_leader:
      return
    with self._failing_clearly():
      # Later lines are from a run that died before saving.
      lines = history.complete_lines(workdir.local)
      kept = [line for line, record in lines if step and record["step"] <= step]
      files.write_text(workdir.local / layout.METRICS, "".join(kept))
      self._tensorboard = TensorBoardWriter(workdir.local / "tensorboard", step + 1 if step else 0)

  @contextlib.contextmanager
  def _failing_clearly(self) -> Iterator[None]:
    try:
      yield
    except OSError as error:
      raise Error(
        f"Cannot write in {self._workdir.local} ({error.strerror}). The last checkpoint is whole. "
        "Make room, and run the same command again."
      ) from None

  def write_scalars(self, step: int, values: dict[str, float], plots: Sequence[Plot]) -> None:
    if self._is_leader:
      self._write_scalars(step, values, plots)
    for callback in self._callbacks:
      callback(step, dict(values))

  def _write_scalars(self, step: int, values: dict[str, float], plots: Sequence[Plot]) -> None:
    """Every few minutes, it also has the report brought up to date, and does not wait for that."""
    with self._failing_clearly():
      with open(self._workdir.local / layout.METRICS, "a", encoding="utf-8") as file:
        file.write(files.to_json({"step": step, **values}) + "\n")
        file.flush()
        os.fsync(file.fileno())  # A checkpoint must never be ahead of the history.
      self._tensorboard.write(step, values)
    if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
      self._reported_at = math.inf  # No other begins until this one is done.
      self._is_drawn.clear()
      threading.Thread(target=self._refresh_report, args=(plots,), daemon=True).start()

  def write_result(self, result: dict[str, Any]) -> None:
    if self._is_leader:
      with self._failing_clearly():
        files.write_json(self._workdir.local / layout.RESULT, result)

  def _refresh_report(self, plots: Sequence[Plot]) -> None:
    """On a thread of its own, which only waits: for the process that draws, and for the bucket."""
    try:
      report.write_in_a_process(self._workdir.local, plots)
    except OSError as error:
      log.warn(f"The report was not brought up to date ({error}).")
    finally:
      self._is_drawn.set()
    try:
      self._workdir.push()
    except Error as error:  # If it lasts, the next checkpoint meets it too.
      log.warn(f"The logs were not sent. {error}")
    self._reported_at = time.monotonic()

  def write_report(self, plots: Sequence[Plot]) -> None:
    """The last one, when training has ended."""
    if self._is_leader:
      self._is_drawn.wait()  # Or an older report could replace this one.
      with self._failing_clearly():
        report.write(self._workdir.local, plots)
      self.flush()

  def flush(self) -> None:
    if self._is_leader:
      self._workdir.push()


class Profiler:
  """A trace of the `count` steps that follow step `start`, where TensorBoard finds it."""

  def __init__(self, workdir: RunFolder, start: int, count: int) -> None:
    self._workdir, self._is_on = workdir, False
    self.switches_at = (start, start + count) if count else ()

  def switch(self) -> None:
    if self._is_on:
      self.close()
    elif hosts.is_leader():
      jax.profiler.start_trace(self._workdir.local / "tensorboard")
      self._is_on = True

  def close(self) -> None:
    if self._is_on:
      self._is_on = False
      jax.profiler.stop_trace()
      log.info(f"The trace is in {self._workdir}/tensorboard/plugins/profile.")
