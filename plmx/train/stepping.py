"""Runs steps one after another, and times them. Training and benchmarks share this."""

import contextlib
import time
from collections.abc import Generator
from typing import NamedTuple

import jax

from plmx.tasks.base import Tree
from plmx.train import hardware
from plmx.train.prefetch import prefetch
from plmx.train.progress import Pace
from plmx.train.step import State
from plmx.train.trainer import Trainer


class Stepped(NamedTuple):
  step: int  # How many steps are done.
  state: State  # Valid until the next step is asked for.
  metrics: dict[str, float]
  tokens: int
  seconds: float
  waiting: float


def new_pace(trainer: Trainer) -> Pace:
  config, flops = trainer.config, trainer.task.flops_per_row
  at_peak = flops and flops * config.batch_size / hardware.peak_flops(
    trainer.mesh, config.model.dtype
  )
  return Pace(config.batch_size, at_peak)


def run_steps(
  trainer: Trainer, state: State, frozen: Tree, first: int, last: int
) -> Generator[Stepped]:
  """Takes `state` from `first` steps done to `last`."""
  with contextlib.closing(prefetch(trainer.inputs, range(first, last))) as batches:
    for step in range(first + 1, last + 1):
      start, compiling = time.perf_counter(), trainer.compile_seconds
      inputs = next(batches)
      waiting = time.perf_counter() - start
      state, metrics = trainer.step(state, frozen, inputs)
      values = {name: value.item() for name, value in jax.device_get(metrics).items()}
      seconds = time.perf_counter() - start - (trainer.compile_seconds - compiling)
      yield Stepped(step, state, values, inputs.tokens, seconds, waiting)
