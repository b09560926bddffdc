"""`plmx bench`: times the real training step, with its input pipeline, and writes nothing."""

import itertools
from typing import Any

from plmx.config.flat import to_plain
from plmx.train import hardware, microbatch
from plmx.train.stepping import new_pace, run_steps
from plmx.train.trainer import Trainer, make_task

_WARMUP_STEPS = 2


def bench(config: Any, steps: int) -> dict[str, Any]:
  trainer = Trainer(*make_task(config))
  config, pace = trainer.config, new_pace(trainer)
  # The pause lets the timed steps start on idle devices.
  timed = run_steps(
    trainer, *trainer.init(), 0, _WARMUP_STEPS + steps, lambda step: step == _WARMUP_STEPS
  )
  for done in itertools.islice(timed, _WARMUP_STEPS, None):
    pace.add(done.tokens, done.seconds, done.waiting, done.share)
  largest = trainer.compiled_step(trainer.inputs(trainer.task.largest_step))
  return {
    "mfu": None,
    **pace.rates(),
    "step_seconds": pace.seconds / pace.steps,
    "peak_memory_gib": microbatch.bytes_needed(largest) / 2**30,
    "compile_seconds": trainer.compile_seconds,
    "attention": to_plain(config.model.get("attention")),
    "row_kernels": config.model.get("row_kernels"),
    "dtype": config.model.dtype,
    "batch_size": config.batch_size,
    "microbatch_size": config.microbatch_size,
    "devices": hardware.describe_devices(trainer.mesh),
    "loss": done.metrics["loss"],
  }
