"""Runs steps one after another, and times them. Training and benchmarks share this."""

import collections
import contextlib
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax

from plmx.tasks.base import Tree
from plmx.train import hardware
from plmx.train.prefetch import prefetch
from plmx.train.progress import Pace
from plmx.train.step import State
from plmx.train.trainer import Trainer


class Stepped(NamedTuple):
  step: int  # How many steps are done.
  state: State | None  # Where the run pauses; valid until the next step is asked for.
  metrics: dict[str, Any]
  tokens: int
  share: float
  seconds: float
  waiting: float


def new_pace(trainer: Trainer) -> Pace:
  config, flops = trainer.config, trainer.task.flops_per_row
  at_peak = flops and flops * config.batch_size / hardware.peak_flops(
    trainer.mesh, config.model.dtype
  )
  return Pace(config.batch_size, at_peak)


def run_steps(
  trainer: Trainer,
  state: State,
  frozen: Tree,
  first: int,
  last: int,
  pauses: Callable[[int], bool] = lambda _: False,
) -> Generator[Stepped]:
  """Takes `state` from `first` steps done to `last`.

  The next step is queued before this one's metrics are read, so the devices never wait for the
  host. That uses up this step's state, unless it is the last or `pauses(step)`.
  """
  with contextlib.closing(prefetch(trainer.inputs, range(first, last))) as batches:
    queued: collections.deque[Stepped] = collections.deque()

    def clock() -> float:
      return time.perf_counter() - trainer.compile_seconds

    start = clock()
    for step in range(first + 1, last + 1):
      asked = clock()
      trainer.report(f"making the batch of step {step}")
      inputs = next(batches)
      waiting = clock() - asked
      trainer.report(f"compiling step {step}")
      trainer.compiled_step(inputs)  # Only new shapes take time.
      trainer.report(f"running step {step}")
      state, metrics = trainer.step(state, frozen, inputs)
      stays = pauses(step) or step == last
      queued.append(
        Stepped(step, state if stays else None, metrics, inputs.tokens, inputs.share, 0, waiting)
      )
      while len(queued) > (0 if stays else 1):
        done = queued.popleft()
        values = {name: value.item() for name, value in jax.device_get(done.metrics).items()}
        previous, start = start, clock()
        yield done._replace(metrics=values, seconds=start - previous)
      if stays:
        start = clock()  # Evaluating and saving are not part of a step.
