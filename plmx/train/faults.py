"""What ends a run early: signals, a loss that diverges, a dead or stuck host, too little memory."""

import contextlib
import enum
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from plmx import hosts, log
from plmx.errors import Error
from plmx.train.execution import Execution

_WAY_BACK = "The last checkpoint is whole. Run the same command on every host to go on from it."
# JAX aborts a process up to 100 s after another has died, with no chance for a last word. So a long
# wait is explained before then, where one is not usual.
_SUSPICIOUS_SECONDS = 40.0
_MOST_SKIPPED_IN_A_ROW = 30  # More than float16 needs to bring its loss scale down to 1.
_STEPS_OF_GRACE = 100  # A long run is not judged by fewer.
_OVERDUE = 1  # Below every signal's number, with which it shares a poll.


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
  """Holds back a first Ctrl-C or SIGTERM until the block has ended. A second Ctrl-C acts at once.

  A second SIGTERM does not, since a scheduler and a wrapper script may each send one.
  """
  received: list[int] = []
  is_main = threading.current_thread() is threading.main_thread()
  previous: dict[Any, Any] = {
    number: signal.getsignal(number)
    for number in (signal.SIGINT, signal.SIGTERM)
    if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)
  }

  def note(number: int, _: Any) -> None:
    received.append(number)
    if number == signal.SIGINT:
      signal.signal(number, previous[number])

  for number in previous:
    signal.signal(number, note)
  try:
    yield received
  finally:
    for number, handler in previous.items():
      signal.signal(number, handler)
  if received:
    signal.raise_signal(received[0])


class Interruptions:
  """Asks for a save after a signal, or `minutes` after the last. Hosts must agree on both."""

  def __init__(self, signals: list[int], minutes: float) -> None:
    self._signals, self._seconds = signals, minutes * 60
    self._poll, self._saved_at = hosts.Poll(), time.monotonic()

  def poll(self) -> tuple[bool, bool]:
    """Whether to save after this step, and whether to stop there. Every host asks at every step."""
    is_overdue = 0 < self._seconds <= time.monotonic() - self._saved_at
    own = self._signals[0] if self._signals else _OVERDUE if is_overdue else 0
    highest = self._poll.ask(own)
    if highest > _OVERDUE:
      self._signals.append(highest)  # So this host ends as the one that got the signal does.
    return highest > 0, highest > _OVERDUE

  def note_save(self) -> None:
    self._saved_at = time.monotonic()


def less_memory(execution: Execution) -> str:
  """The way out of a step that does not fit."""
  if execution.microbatch_size > 1:
    return f"Lower microbatch_size from {execution.microbatch_size}; the updates stay the same."
  first = "Set model.remat=layers, raise" if execution.remat != "layers" else "Raise"
  return f"{first} mesh.fsdp, or use a smaller model or length."


def check_skipped(step: int, in_a_row: int, skipped: int, steps: int, dtype: str) -> None:
  """Names a step that was skipped, and ends a run of `steps` that is not learning."""
  if not in_a_row:
    return
  way_out = "Lower optimizer.learning_rate, check the data, or set model.dtype=float32."
  remedy = " The loss scale is halved." if dtype == "float16" else ""
  log.warn(f"Step {step} is skipped, because its loss or gradient is not finite.{remedy}")
  if in_a_row >= _MOST_SKIPPED_IN_A_ROW:
    raise Error(
      f"The loss or gradient was not finite in the {in_a_row} steps up to step {step}, so none "
      f"was applied. {way_out}"
    )
  if 2 * skipped > max(step, min(steps, _STEPS_OF_GRACE)):
    raise Error(
      f"{skipped:,} of the first {step:,} steps were skipped, because their loss or gradient was "
      f"not finite. {way_out}"
    )


class Activity(enum.Enum):
  STARTING = "starting"
  FITTING = "compiling the step"
  INITIALIZING = "making or restoring the weights"
  LOADING = "making the batch of step {}"
  COMPILING = "compiling step {}"
  RUNNING = "running step {}"
  SCORING = "scoring row {:,} of {:,}"
  SAVING = "saving step {}"


class Watchdog:
  """Knows what a run is doing. Among several hosts, ends the process if that takes too long."""

  def __init__(self, stall_minutes: float) -> None:
    self._minutes, self._closed = stall_minutes, threading.Event()
    self.execution: Execution | None = None  # Once it is chosen.
    self.note(Activity.STARTING)
    if jax.process_count() > 1 and stall_minutes:
      threading.Thread(target=self._watch, name="plmx-watchdog", daemon=True).start()

  def note(self, activity: Activity, *numbers: int) -> None:
    self._now = activity, activity.value.format(*numbers), time.monotonic()

  def _watch(self) -> None:
    usually_short = {Activity.RUNNING, Activity.SAVING}
    while not self._closed.wait(1):
      activity, doing, since = self._now
      seconds = time.monotonic() - since
      if seconds > _SUSPICIOUS_SECONDS and activity in usually_short:
        usually_short.remove(activity)  # Said once.
        log.warn(
          f"{hosts.name()} has been {doing} for {seconds:.0f} s, so a host may have died. If so, "
          f"JAX will name it and end the job. {_WAY_BACK}"
        )
      if seconds > self._minutes * 60:
        log.error(
          f"{hosts.name()} has been {doing} for {self._minutes:g} minutes (stall_minutes), so a "
          f"host is stuck. Each host's log says what it was doing. {_WAY_BACK}"
        )
        os._exit(1)  # The main thread may be inside a collective, where no exception reaches it.

  def __enter__(self) -> "Watchdog":
    return self

  def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
    self._closed.set()
    _, doing, _ = self._now
    if self.execution and isinstance(error, Exception) and hosts.is_out_of_memory(error):
      raise Error(f"Memory ran out while {doing}. {less_memory(self.execution)}") from None
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and jax.process_count() > 1:
      log.error(f"{hosts.name()} failed while {doing}; a host may have died. {_WAY_BACK}")
