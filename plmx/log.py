"""Messages for the person watching, at the level that `absl.logging.set_verbosity` sets.

They are plain lines on standard error, or in a program under `absl.app`, entries of its log.
"""

import contextlib
import logging as python_logging
import sys
from collections.abc import Iterable, Iterator

import rich.progress
from absl import flags, logging
from absl.logging import converter
from rich.console import Console


class _PlainHandler(python_logging.Handler):
  def emit(self, record: python_logging.LogRecord) -> None:
    # Notebooks and progress bars replace sys.stderr, so it is looked up each time.
    print(record.getMessage(), file=sys.stderr, flush=True)


# A logger of our own: orbax also logs to absl's, which adds a handler to the caller's root logger.
_logger = logging.get_absl_logger().getChild("plmx")
_logger.addHandler(_PlainHandler())
_logger.setLevel(python_logging.INFO)
_logger.propagate = False
_muted = False
Message = tuple[int, str, str]  # Its level, its prefix and its text.
_recordings: list[list[Message]] = []


@contextlib.contextmanager
def silenced() -> Iterator[None]:
  """For reading again what has been reported once."""
  global _muted
  was_muted, _muted = _muted, True
  try:
    yield
  finally:
    _muted = was_muted


def mute_progress() -> None:
  """For all but one of a job's processes, which would say the same. Errors still show."""
  global _muted
  _muted = True


def _is_shown(level: int) -> bool:
  """Until a level is set, all is shown. Making absl's own level INFO would let orbax's lines in."""
  if _muted and level > logging.ERROR:
    return False
  return flags.FLAGS["verbosity"].using_default_value or level <= logging.get_verbosity()


def _log(level: int, prefix: str, message: str) -> None:
  for recording in _recordings:
    recording.append((level, prefix, message))
  if not _is_shown(level):
    return
  if logging.get_absl_handler() in python_logging.root.handlers:
    logging.log(level, "%s", message, stacklevel=3)
  else:
    _logger.log(converter.absl_to_standard(level), "%s%s", prefix, message, stacklevel=3)


def info(message: str) -> None:
  _log(logging.INFO, "", message)


def warn(message: str) -> None:
  _log(logging.WARNING, "WARNING: ", message)


def error(message: str) -> None:
  _log(logging.ERROR, "plmx: error: ", message)


@contextlib.contextmanager
def recorded() -> Iterator[list[Message]]:
  """Collects the block's messages, shown or not, so that a cache can `repeat` them."""
  _recordings.append([])
  try:
    yield _recordings[-1]
  finally:
    _recordings.pop()


def repeat(messages: Iterable[Message]) -> None:
  for message in messages:
    _log(*message)


def progress_bar(*columns: str | rich.progress.ProgressColumn) -> rich.progress.Progress:
  """A live display with these columns. It is `disable`d unless a terminal or notebook shows it."""
  console = Console(stderr=True)
  live = (console.is_terminal or console.is_jupyter) and _is_shown(logging.INFO)
  return rich.progress.Progress(
    *columns, console=console, disable=not live, redirect_stdout=False, refresh_per_second=2
  )
