"""What the person at the terminal sees while a run trains."""

import dataclasses
from collections.abc import Mapping

import rich.progress

from plmx import log


def duration(seconds: float) -> str:
  for unit, size in (("years", 365.25 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
    if seconds >= 2 * size:
      return f"{seconds / size:.1f} {unit}"
  return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


@dataclasses.dataclass
class Pace:
  """Speed over some steps. Evaluating, saving and compiling are not part of the time."""

  batch_size: int
  mfu_seconds: float | None  # How long a step would take at the devices' peak.
  steps: int = 0
  tokens: int = 0
  seconds: float = 0.0
  waiting: float = 0.0
  work: float = 0.0  # In steps; a packed one is less than one.

  def add(self, tokens: int, seconds: float, waiting: float, share: float) -> None:
    self.work += share
    self.steps += 1
    self.tokens += tokens
    self.seconds += seconds
    self.waiting += waiting

  def restarted(self) -> "Pace":
    return Pace(self.batch_size, self.mfu_seconds)

  def rates(self) -> dict[str, float]:
    rates = {
      "sequences_per_second": self.steps * self.batch_size / self.seconds,
      "tokens_per_second": self.tokens / self.seconds,
      "input_wait_fraction": self.waiting / self.seconds,
    }
    return rates | (
      {"mfu": self.work * self.mfu_seconds / self.seconds} if self.mfu_seconds else {}
    )

  def time_for(self, steps: int) -> str:
    return duration(steps * self.seconds / self.steps)


class Progress:
  """A bar in a terminal or notebook, and a plain line for each logged step anywhere else."""

  def __init__(self, first: int, last: int) -> None:
    self._first, self._last = first, last
    self._bar = log.progress_bar(rich.progress.BarColumn(10), "{task.description}")
    self._line = self._bar.add_task("", total=last, completed=first)
    if not self._bar.disable:
      self._bar.start()

  def show(self, step: int, loss: float, pace: Pace, logged: bool) -> None:
    rates, left = pace.rates(), pace.time_for(self._last - step)
    tokens, rows = rates["tokens_per_second"], rates["sequences_per_second"]
    parts = [
      f"step {step}/{self._last}",
      f"loss {loss:.3f}",
      f"{tokens:,.0f} tokens/s" if tokens else f"{rows:,.0f} rows/s",
      *([f"MFU {rates['mfu']:.0%}"] if "mfu" in rates else []),
      f"input wait {rates['input_wait_fraction']:.0%}",
      f"{left} left",
    ]
    self._bar.update(self._line, completed=step, description="  ".join(parts))
    if logged and self._bar.disable:
      log.info("  ".join(parts))
    if step == self._first + 1 and step < self._last:
      log.info(f"At the pace of this first step, the run will take about {left} more.")

  def show_evaluation(self, step: int, scores: Mapping[str, float]) -> None:
    if scores:
      parts = (f"{name} {round(value, 4)}" for name, value in scores.items())
      log.info("  ".join([f"step {step}", *parts]))

  def close(self) -> None:
    if not self._bar.disable:
      self._bar.stop()
