"""Shows how much of the input has been read: a bar on a terminal, and otherwise a line a minute."""

import time
from collections.abc import Generator

import rich.progress

from plmx import log
from plmx.data_pipelines.blocks import Block
from plmx.data_pipelines.readers import Inputs

_SECONDS_BETWEEN_LINES = 60


def blocks_of(inputs: Inputs, activity: str) -> Generator[Block, None, None]:
  bar = log.progress_bar(
    activity,
    rich.progress.BarColumn(),
    rich.progress.DownloadColumn(),
    rich.progress.TransferSpeedColumn(),
    rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
  )
  task, shown = bar.add_task(activity, total=inputs.total_bytes), time.monotonic()
  with bar:
    for block in inputs.blocks():
      bar.update(task, completed=inputs.bytes_read)
      if bar.disable and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
        log.info(
          f"{activity}: {inputs.bytes_read / 1e6:,.0f} of {inputs.total_bytes / 1e6:,.0f} MB"
        )
        shown = time.monotonic()
      yield block
    bar.update(task, completed=inputs.total_bytes)
