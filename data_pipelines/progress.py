"""Shows how much of the input has been read."""

import contextlib
import time
from collections.abc import Callable, Iterator

import rich.progress

from plmx import log

_SECONDS_BETWEEN_LINES = 60


@contextlib.contextmanager
def showing(activity: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
  """Yields what to tell of further bytes. A terminal gets a bar, and a log a line a minute."""
  bar = log.progress_bar(
    activity,
    rich.progress.BarColumn(),
    rich.progress.DownloadColumn(),
    rich.progress.TransferSpeedColumn(),
    rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
  )
  task, done, shown = bar.add_task(activity, total=total_bytes), 0, time.monotonic()

  def advance(count: int) -> None:
    nonlocal done, shown
    done += count
    bar.update(task, completed=done)
    if bar.disable and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
      log.info(f"{activity}: {done / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB")
      shown = time.monotonic()

  with bar:
    yield advance
