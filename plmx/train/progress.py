"""What the person at the terminal sees while a run trains."""

import dataclasses
import shlex
from collections.abc import Mapping
from typing import Any

import rich.progress

from plmx import log
from plmx.checkpoints import layout
from plmx.config.flat import flatten, to_plain
from plmx.tasks.base import Task
from plmx.train import hardware, schedules, summary
from plmx.train.summary import duration
from plmx.train.trainer import StepInputs, Trainer

_MANY_EPOCHS = 100
_LONG_STEP_SECONDS = 60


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
      "step_seconds": self.seconds / self.steps,
    }
    if self.peak_step_seconds:
      rates["mfu"] = self.work * self.peak_step_seconds / self.seconds
    return rates


def announce(trainer: Trainer) -> None:
  config, rows = trainer.config, trainer.task.train_rows
  settings, passes = flatten(to_plain(config)), trainer.microbatches().count
  log.info(
    f"Training {summary.model(settings, trainer.num_parameters)} on {summary.data(settings)}: "
    f"{summary.length(settings, rows)}. It runs on {hardware.describe_devices(trainer.mesh)} in "
    f"{config.model.dtype}{f', in {passes} micro-batches a step' if passes > 1 else ''}"
    f"{', with layers recomputed' if config.model.remat == 'layers' else ''}."
  )
  if rows and config.steps * config.batch_size / rows > _MANY_EPOCHS:
    log.info("With so many passes, expect it to overfit.")
  warmup = schedules.warmup_steps(config.optimizer, config.steps)
  if warmup > config.steps:
    log.warn(
      f"The run ends inside its {warmup:,} warm-up steps. Set optimizer.warmup_fraction to "
      "scale them."
    )


def _listed(scores: Mapping[str, Any], split: str, names: list[str]) -> str:
  found = (name for name in names if f"{split}/{name}" in scores)
  return ", ".join(f"{name} {summary.rounded(scores[f'{split}/{name}'])}" for name in found)


def conclude(task: Task, result: Mapping[str, Any], folder: str) -> None:
  """The last words of a finished run."""
  if "stopped_early" in result:
    log.info(
      f"Stopped early at step {result['step']:,}, since {task.best_by} has not improved in "
      f"{task.config.early_stopping} evaluation(s)."
    )
  names = summary.main_scores(result, task.best_by)
  if "best_step" in result:
    log.info(
      f"The run's model is that of step {result['best_step']}, the best by {task.best_by}: "
      f"{_listed(result, 'eval', names)}."
    )
  tested = {key.replace("test/", "eval/", 1): result[key] for key in result if "test/" in key}
  if tested:
    shown = [name for name in names if f"eval/{name}" in tested] or summary.main_scores(tested, "")
    log.info(f"On the test data: {_listed(result, 'test', shown)}.")
  if "warning" in result:
    log.warn(result["warning"])
  log.info(f"The report is {folder}/{layout.REPORT}")
  if task.next_command:
    log.info(f"Next: {task.next_command.format(run=shlex.quote(folder))}")


class Progress:
  """A bar in a terminal or notebook, and a plain line for each logged step anywhere else."""

  def __init__(self, first: int, last: int, peak_step_seconds: float | None) -> None:
    self._first, self._last = first, last
    # Where even the first step is a long wait, the estimate cannot wait for it.
    self._has_estimated = (peak_step_seconds or 0) > _LONG_STEP_SECONDS
    if self._has_estimated and peak_step_seconds:
      log.info(
        f"Even at the devices' peak rate, a step takes {duration(peak_step_seconds)} and the run "
        f"{duration(peak_step_seconds * (last - first))}."
      )
    self._bar = log.progress_bar(rich.progress.BarColumn(10), "{task.description}")
    self._line = self._bar.add_task("", total=last, completed=first)
    if not self._bar.disable:
      self._bar.start()

  def estimate(self, step: int, seconds: float) -> None:
    """From the time of the second step, since the first also warms the devices up."""
    if step == self._first + 2 and step < self._last and not self._has_estimated:
      log.info(f"The run will take about {duration(seconds * (self._last - self._first))}.")

  def show(self, step: int, loss: float, throughput: Throughput, logged: bool) -> None:
    rates = throughput.rates()
    left = duration((self._last - step) * rates["step_seconds"])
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

  def show_evaluation(self, step: int, scores: Mapping[str, float], best_by: str | None) -> None:
    if names := summary.main_scores(scores, best_by):
      log.info(f"Scores at step {step}: {_listed(scores, 'eval', names)}")

  def close(self) -> None:
    if not self._bar.disable:
      self._bar.stop()
