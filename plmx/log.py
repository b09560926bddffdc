"""Messages for the person watching. They go to standard error; standard output is for results."""

import sys

import rich.progress
from rich.console import Console

_muted = False


def mute_progress() -> None:
  """For all but one of a job's processes, which would say the same. Errors still show."""
  global _muted
  _muted = True


def info(message: str) -> None:
  if not _muted:
    print(message, file=sys.stderr, flush=True)


def error(message: str) -> None:
  print(f"plmx: error: {message}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
  info(f"WARNING: {message}")


def progress_bar(*columns: str | rich.progress.ProgressColumn) -> rich.progress.Progress:
  """A live display with these columns. It is `disable`d unless a terminal or notebook shows it."""
  console = Console(stderr=True)
  live = (console.is_terminal or console.is_jupyter) and not _muted
  return rich.progress.Progress(
    *columns, console=console, disable=not live, redirect_stdout=False, refresh_per_second=2
  )
