"""What bringing report.html up to date costs a run that has logged many steps.

python -m benchmarks.report --lines 100000
"""

import argparse
import json
import os
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np

import plmx
from plmx.checkpoints import layout, run_record
from plmx.checkpoints.run_folder import RunFolder
from plmx.config.flat import to_plain
from plmx.train import metric_writers

_KEYS = ("loss", "mlm_loss", "pair_loss", "mlm_accuracy", "pair_accuracy", "grad_norm")
_KEYS += ("learning_rate", "sequences_per_second", "tokens_per_second", "mfu")


def write_run(folder: Path, lines: int) -> None:
  settings = to_plain(plmx.get_config("bert_base"))
  run_record.write(folder, run_record.RunRecord(settings, "", {}, None, layout.FORMAT_VERSION))
  with open(folder / layout.METRICS, "w") as file:
    for step, values in enumerate(np.random.default_rng(0).random((lines, len(_KEYS))).tolist()):
      file.write(json.dumps({"step": step, **dict(zip(_KEYS, values, strict=True))}) + "\n")


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--lines", type=int, default=100_000)
  lines = parser.parse_args().lines
  with tempfile.TemporaryDirectory() as name:
    write_run(folder := Path(name), lines)
    writer, threads = metric_writers.MetricWriter(RunFolder(folder), lines), threading.enumerate()
    start, cpu, children = time.perf_counter(), time.process_time(), sum(os.times()[2:4])
    with mock.patch.object(metric_writers, "_SECONDS_BETWEEN_REPORTS", 0):
      writer.write_scalars(lines, {"loss": 0.5}, ())
    waited = time.perf_counter() - start
    for thread in set(threading.enumerate()) - set(threads):
      thread.join()
    result = {
      "lines": lines,
      "seconds_waited": waited,
      "cpu_seconds_in_the_run": time.process_time() - cpu,
      "cpu_seconds_beside_it": sum(os.times()[2:4]) - children,
      "report_bytes": (folder / layout.REPORT).stat().st_size,
    }
  print(json.dumps(result))


if __name__ == "__main__":
  main()
