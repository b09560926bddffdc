import re
import threading

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from plmx.charts import Plot
from plmx.checkpoints import layout, run_record
from plmx.checkpoints.run_folder import RunFolder
from plmx.train import report
from plmx.train.metric_writers import MetricWriter
from tests import support


def test_tensorboard_shows_the_history_without_the_steps_that_a_crash_lost(tmp_path):
  first = MetricWriter(RunFolder(tmp_path), 0)
  for step, loss in enumerate([2.5, 0.0, 9.0, 9.0], start=1):
    values = {"loss": loss, "eval/f1": float("nan") if step == 1 else 1 / step}
    first.write_scalars(step, values, plots=())
  MetricWriter(RunFolder(tmp_path), 2).write_scalars(3, {"loss": -1.0}, plots=())
  board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
  shown = {tag: [(e.step, e.value) for e in board.Scalars(tag)] for tag in board.Tags()["scalars"]}
  assert shown == {"loss": [(1, 2.5), (2, 0), (3, -1)], "eval/f1": [(2, 0.5)]}
  assert support.history(tmp_path, "loss") == [2.5, 0, -1]


def test_starting_imports_no_large_package_that_a_run_may_not_need():
  done = support.python("-c", "import sys, plmx.train.run; print(*sys.modules)")
  loaded = set(done.stdout.split())
  assert "jax" in loaded and not loaded & {"torch", "tensorflow", "google.cloud.storage"}


def test_logging_goes_on_while_another_process_draws_the_report(tmp_path, monkeypatch, capsys):
  run_record.write(tmp_path, run_record.RunRecord({"seed": 1}, "", {}, None, layout.FORMAT_VERSION))
  may_draw, calls, draw = threading.Event(), [], report.write_in_a_process

  def held_back(*arguments):
    calls.append(threading.current_thread())
    assert may_draw.wait(60)
    draw(*arguments)

  monkeypatch.setattr(report, "write_in_a_process", held_back)
  monkeypatch.setattr("plmx.train.metric_writers._SECONDS_BETWEEN_REPORTS", -1)
  writer, plots = MetricWriter(RunFolder(tmp_path), 0), [Plot("own", "x", {"a": np.eye(2)})]
  for step in (1, 2, 3):
    writer.write_scalars(step, {"loss": 1 / step}, plots)
  assert not (tmp_path / "report.html").exists()
  may_draw.set()
  writer._is_drawn.wait()
  assert len(calls) == 1 and not capsys.readouterr().err
  assert re.findall('alt="(.*?)"', (tmp_path / "report.html").read_text()) == ["loss", "own"]

  calls[0].join()
  (tmp_path / "config.json").write_text("{")
  writer.write_scalars(4, {"loss": 0.1}, ())
  writer._is_drawn.wait()
  assert "The report was not brought up to date" in capsys.readouterr().err


def test_drawing_the_report_needs_no_jax():
  done = support.python("-c", "import sys, plmx.train.report; print(*sys.modules)")
  assert "numpy" in done.stdout.split() and "jax" not in done.stdout.split()
