"""What a run writes for people: metrics.jsonl, TensorBoard's files, the result and the report.

TensorBoard's own writer brings a web server with it, and tensorboardX imports PyTorch wherever that
is installed, as on Colab, which doubles the time of a run's imports.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from plmx import charts, files, hosts, log
from plmx.charts import Plot
from plmx.checkpoints import layout, run_record
from plmx.checkpoints.run_folder import RunFolder
from plmx.data.tensorflow_files import as_record, message_class
from plmx.errors import Error
from plmx.train.trackers import Callback

METRICS = "metrics.jsonl"
_SECONDS_BETWEEN_REPORTS = 120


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


def write_report(workdir: Path, plots: Sequence[Plot]) -> None:
  curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
  for line in read_history(workdir):
    for key, value in line.items():
      if key != "step" and value is not None:
        label = "evaluation" if key.startswith("eval/") else "training"
        curves.setdefault(key.removeprefix("eval/"), {}).setdefault(label, []).append(
          (line["step"], value)
        )
  names = [name for name in curves if any(v for points in curves[name].values() for _, v in points)]
  names.sort(key=lambda name: ("loss" not in name, "evaluation" not in curves[name]))
  result = workdir / layout.RESULT
  record = run_record.read(workdir)
  assert record
  body = (
    (f"<h2>Last evaluation</h2>{charts.table(files.read_json(result))}" if result.exists() else "")
    + charts.plotted(plots)
    + f"<h2>Curves</h2>{charts.plotted(Plot(name, 'step', curves[name]) for name in names)}"
    + f"<h2>Settings</h2>{charts.table(record.settings)}"
  )
  files.write_text(workdir / "report.html", charts.page(workdir.resolve().name, body))


class MetricWriter:
  """Continues a run's history after `step`. Every host has one, but only the leader's writes."""

  def __init__(self, workdir: RunFolder, step: int, callbacks: Sequence[Callback] = ()) -> None:
    self._workdir, self._reported_at, self._callbacks = workdir, time.monotonic(), callbacks
    self._is_leader = hosts.is_leader()
    if not self._is_leader:
      return
    with self._failing_clearly():
      # Later lines are from a run that died before saving.
      lines = _complete_lines(workdir.local)
      kept = [f"{line}\n" for line, record in lines if step and record["step"] <= step]
      files.write_text(workdir.local / METRICS, "".join(kept))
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
    """Also brings the report up to date, every few minutes."""
    with self._failing_clearly():
      with open(self._workdir.local / METRICS, "a", encoding="utf-8") as file:
        file.write(files.to_json({"step": step, **values}) + "\n")
        file.flush()
        os.fsync(file.fileno())  # A checkpoint must never be ahead of the history.
      self._tensorboard.write(step, values)
    if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
      self.write_report(plots)

  def write_result(self, step: int, scores: dict[str, Any]) -> None:
    if self._is_leader:
      with self._failing_clearly():
        files.write_json(self._workdir.local / layout.RESULT, {"step": step, **scores})

  def write_report(self, plots: Sequence[Plot]) -> None:
    if self._is_leader:
      with self._failing_clearly():
        write_report(self._workdir.local, plots)
      self.flush()
      self._reported_at = time.monotonic()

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
