"""Goes on with a run whose `steps` have been raised, from a step that the longer run shares."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from plmx import log
from plmx.checkpoints import layout
from plmx.checkpoints.run_folder import Checkpoints, RunFolder
from plmx.config.defaults import Config
from plmx.errors import Error
from plmx.train import schedules

_SHAPE = ("warmup_steps", "warmup_fraction", "decay_fraction")
# These may change with `steps`, since it is their outcome that is compared.
KEYS = ("steps", "epochs", *(f"optimizer.{name}" for name in _SHAPE))


def is_longer(stored: Mapping[str, Any], config: Config) -> bool:
  return bool(config.steps > stored["steps"])


def branch_step(config: Config) -> int | None:
  """The step whose checkpoint a longer run would need, if that is not the last."""
  if config.optimizer.schedule != "wsd":
    return None
  return schedules.decay_start(config.optimizer, config.steps)


def first_step(folder: RunFolder, stored: Mapping[str, Any], config: Config, done: int) -> int:
  """Where the longer run goes on from. It sets aside the checkpoints after that step."""
  shape = {name: stored.get(f"optimizer.{name}") for name in _SHAPE}
  optimizer = {"schedule": config.optimizer.schedule, **shape}
  before = ConfigDict({"steps": stored["steps"], "optimizer": optimizer})
  shared = schedules.steps_in_common(before, config)
  if done <= shared:
    return done
  checkpoints = Checkpoints(folder)
  if (branch := branch_step(before)) in checkpoints.steps() and branch <= shared:
    checkpoints.finish_after(branch)
    log.info(
      f"The longer run goes on from step {branch:,}, where the rate began to fall. The model of "
      f"step {done:,} is now {folder}/{layout.FINISHED}/{done}."
    )
    return checkpoints.latest_valid_step()

  refusal = f"{folder} has taken {done:,} of {stored['steps']:,} steps, and with {config.steps:,}"
  warmup = schedules.warmup_steps(before.optimizer, before.steps)
  could_go_on = config.optimizer.schedule in ("constant", "wsd") or done <= warmup
  if could_go_on and warmup != schedules.warmup_steps(config.optimizer, config.steps):
    raise Error(
      f"{refusal} its warm-up would have been another. To keep it, set "
      f"optimizer.warmup_steps={warmup} and optimizer.warmup_fraction=None."
    )
  raise Error(
    f"{refusal} their learning rates would have been others. Start a new run from its weights, "
    f"with init_from={folder} and another --workdir. With optimizer.schedule=wsd, that one can be "
    "made longer at any time."
  )
