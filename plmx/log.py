"""Messages for the person watching. They go to standard error; standard output is for results."""

import sys

import rich.progress
from rich.console import Console


def info(message: str) -> None:
  print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
  info(f"WARNING: {message}")


def progress_bar(*columns: str | rich.progress.ProgressColumn) -> rich.progress.Progress:
  """A live display with these columns. It is `disable`d unless a terminal or notebook shows it."""
  console = Console(stderr=True)
  live = console.is_terminal or console.is_jupyter
  return rich.progress.Progress(
    *columns, console=console, disable=not live, redirect_stdout=False, refresh_per_second=2
  )
