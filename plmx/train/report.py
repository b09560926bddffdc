"""A run's report.html, drawn from the files in its folder.

As a program, this takes the folder, and the task's own plots as JSON on standard input. It imports
no JAX, so it starts quickly and asks for no device.
"""

import collections
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import plmx
from plmx import charts, files, log
from plmx.charts import Plot
from plmx.checkpoints import layout, run_record
from plmx.errors import Error

_LOWEST_PRIORITY = 19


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


def _curves(workdir: Path) -> list[Plot]:
  """Losses first, then what is evaluated. A value that is always 0 gets no plot."""
  columns: dict[str, list[float]] = collections.defaultdict(list)  # Step, value, step, value...
  for _, record in complete_lines(workdir):
    step = record.pop("step")
    for key, value in record.items():
      if value is not None:
        columns[key] += step, value
  curves: dict[str, dict[str, Any]] = collections.defaultdict(dict)
  for key, numbers in columns.items():
    label = "evaluation" if key.startswith("eval/") else "training"
    curves[key.removeprefix("eval/")][label] = np.reshape(numbers, (-1, 2))
  names = [name for name in curves if any(points[:, 1].any() for points in curves[name].values())]
  names.sort(key=lambda name: ("loss" not in name, "evaluation" not in curves[name]))
  return [Plot(name, "step", curves[name]) for name in names]


def write(workdir: Path, plots: Sequence[Plot]) -> None:
  result = workdir / layout.RESULT
  record = run_record.read(workdir)
  assert record
  body = (
    (f"<h2>Last evaluation</h2>{charts.table(files.read_json(result))}" if result.exists() else "")
    + charts.plotted(plots)
    + f"<h2>Curves</h2>{charts.plotted(_curves(workdir))}"
    + f"<h2>Settings</h2>{charts.table(record.settings)}"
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
