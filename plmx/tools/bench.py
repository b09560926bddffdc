"""`plmx bench`: times the real training step, with its input pipeline."""

import collections
import itertools
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from plmx.config.defaults import Config
from plmx.config.flat import to_plain
from plmx.tasks.base import Tree
from plmx.train import hardware, memory
from plmx.train.progress import Throughput
from plmx.train.step import State
from plmx.train.trainer import Trainer, make_task

_WARMUP_STEPS, _PROFILED_STEPS = 2, 2
_SHOWN = 25


def _time_steps(
  trainer: Trainer, state: State, frozen: Tree, steps: range
) -> tuple[State, Throughput, float]:
  """Also gives the last loss. As in training, the host stays one step ahead of the devices."""
  throughput = Throughput(trainer.config.batch_size, trainer.peak_step_seconds)

  def clock() -> float:
    return time.perf_counter() - trainer.compile_seconds

  start, loss = clock(), jnp.float32(0)
  for inputs in trainer.prefetch(steps):
    waiting = clock() - start
    state, metrics = trainer.step(state, frozen, inputs)
    loss.block_until_ready()
    loss = metrics["loss"]
    if throughput.steps == len(steps) - 1:
      loss.block_until_ready()
    throughput.add(inputs, clock() - start, waiting)
    start = clock()
  return state, throughput, loss.item()


def bench(config: Config, steps: int, profile_folder: Path | None = None) -> dict[str, Any]:
  hardware.keep_freed_memory()
  trainer = memory.fit(Trainer(*make_task(config)))
  config, (state, frozen) = trainer.config, trainer.init()
  first = next(n for n in itertools.count() if trainer.task.rows_in(n) == config.batch_size)
  state, _, _ = _time_steps(trainer, state, frozen, range(first, first + _WARMUP_STEPS))
  timed = range(first + _WARMUP_STEPS, first + _WARMUP_STEPS + steps)
  state, throughput, loss = _time_steps(trainer, state, frozen, timed)
  largest = trainer.compiled_step(trainer.inputs(trainer.task.largest_step))
  profiled = {}
  if profile_folder:
    # Apart from the timed steps, since the profiler slows them down.
    with jax.profiler.trace(profile_folder):
      _time_steps(trainer, state, frozen, range(first, first + _PROFILED_STEPS))
    (profile_folder / "step.hlo").write_text(largest.as_text() or "")
    profiled["profile"] = slowest_operations(profile_folder, _PROFILED_STEPS)
  return {
    "mfu": None,
    **throughput.rates(),
    "step_seconds": throughput.seconds / throughput.steps,
    "peak_memory_gib": memory.bytes_needed(largest) / 2**30,
    "compile_seconds": trainer.compile_seconds,
    "attention": to_plain(config.model.get("attention")),
    "attention_tuning": config.model.get("attention_tuning"),
    "row_kernels": config.model.get("row_kernels"),
    "dtype": config.model.dtype,
    "batch_size": config.batch_size,
    "microbatch_size": config.microbatch_size,
    "devices": hardware.describe_devices(trainer.mesh),
    "loss": loss,
    **profiled,
  }


def _operations(trace: jax.profiler.ProfileData) -> Iterator[Any]:
  """Those of the first accelerator, or else the host's."""
  for plane in trace.planes:
    if re.fullmatch(r"/device:[GT]PU:0", plane.name):
      lines = [line for line in plane.lines if line.name.startswith(("Stream", "XLA Ops"))]
      return (event for line in lines for event in line.events)
  events = (event for plane in trace.planes for line in plane.lines for event in line.events)
  return (event for event in events if "hlo_op" in dict(event.stats))


def slowest_operations(folder: Path, steps: int) -> dict[str, float]:
  """Of the latest trace there: the milliseconds a step of the slowest kinds of operation."""
  latest = max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
  times: dict[str, float] = collections.defaultdict(float)
  for event in _operations(jax.profiler.ProfileData.from_file(str(latest))):
    times[re.sub(r"[._]\d+$", "", event.name)] += event.duration_ns / 1e6 / steps
  slowest = sorted(times.items(), key=lambda item: -item[1])
  return dict(slowest[:_SHOWN]) | {"all others": sum(time for _, time in slowest[_SHOWN:])}
