"""What the person at the terminal sees while a run trains."""

import dataclasses
from collections.abc import Mapping

import rich.progress

from plmx import log
from plmx.train import hardware, schedules
from plmx.train.trainer import StepInputs, Trainer

_MANY_EPOCHS = 100


def duration(seconds: float) -> str:
  for unit, size in (("years", 365.25 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
    if seconds >= 2 * size:
      return f"{seconds / size:.1f} {unit}"
  return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


@dataclasses.dataclass
class Throughput:
  """Speed over some steps. Evaluating, saving and compiling are not part of the time."""

  batch_size: int
  peak_step_seconds: float | None
  steps: int = 0
  rows: int = 0
  tokens: int = 0
  seconds: float = 0.0
  waiting: float = 0.0  # For input.
  work: float = 0.0  # In steps; a packed or smaller one is less than one.

  def add(self, inputs: StepInputs, seconds: float, waiting: float) -> None:
    self.steps += 1
    self.tokens += inputs.tokens
    self.rows += inputs.rows
    self.work += inputs.packed_share * inputs.rows / self.batch_size
    self.seconds += seconds
    self.waiting += waiting

  def rates(self) -> dict[str, float]:
    rates = {
      "sequences_per_second": self.rows / self.seconds,
      "tokens_per_second": self.tokens / self.seconds,
      "input_wait_fraction": self.waiting / self.seconds,
    }
    if self.peak_step_seconds:
      rates["mfu"] = self.work * self.peak_step_seconds / self.seconds
    return rates


def announce(trainer: Trainer) -> None:
  config, rows = trainer.config, trainer.task.train_rows
  log.info(
    f"Training {trainer.num_parameters:,} parameters in {config.model.dtype} on "
    f"{hardware.describe_devices(trainer.mesh)}: {config.steps:,} steps of "
    f"{config.batch_size:,} rows, each in {trainer.microbatches().count} micro-batch(es) of "
    f"{config.microbatch_size} per device"
    f"{', with layers recomputed' if config.model.remat == 'layers' else ''}."
  )
  if rows:
    epochs = config.steps * config.batch_size / rows
    caution = " Expect it to overfit." if epochs > _MANY_EPOCHS else ""
    log.info(f"That is {epochs:,.2f} passes over the {rows:,} training rows.{caution}")
  if at_peak := trainer.peak_step_seconds:  # On a small machine, even one step is long.
    log.info(
      f"At the devices' peak rate, a step would take {duration(at_peak)} and the run "
      f"{duration(at_peak * config.steps)}. The first step will show the real pace."
    )
  warmup = schedules.warmup_steps(config.optimizer, config.steps)
  if warmup > config.steps:
    log.warn(
      f"The run ends inside its {warmup:,} warm-up steps. Set optimizer.warmup_fraction to "
      "scale them."
    )


class Progress:
  """A bar in a terminal or notebook, and a plain line for each logged step anywhere else."""

  def __init__(self, first: int, last: int) -> None:
    self._first, self._last = first, last
    self._bar = log.progress_bar(rich.progress.BarColumn(10), "{task.description}")
    self._line = self._bar.add_task("", total=last, completed=first)
    if not self._bar.disable:
      self._bar.start()

  def show(self, step: int, loss: float, throughput: Throughput, logged: bool) -> None:
    rates = throughput.rates()
    left = duration((self._last - step) * throughput.seconds / throughput.steps)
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
