"""The learning rate at each step."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from plmx import plugins
from plmx.config.defaults import Config

_DEFAULT_WARMUP_FRACTION = 0.1
# The share of the peak, from the share of the fall that is left.
_FALLS = {
  "linear": lambda left: left,
  "cosine": lambda left: jnp.sin(jnp.pi / 2 * left) ** 2,
  "sqrt": lambda left: 1 - jnp.sqrt(1 - left),
  "constant": jnp.ones_like,
  "wsd": lambda left: left,
}


def warmup_steps(settings: Config, steps: int) -> int:
  if plugins.is_custom(settings.schedule):
    return 0
  if settings.warmup_steps is not None:
    return settings.warmup_steps
  fraction = settings.warmup_fraction
  return round(steps * (_DEFAULT_WARMUP_FRACTION if fraction is None else fraction))


def decay_start(settings: Config, steps: int) -> int:
  """The steps before the rate begins to fall."""
  stable = steps - round(steps * settings.decay_fraction) if settings.schedule == "wsd" else 0
  return max(stable, warmup_steps(settings, steps))


def steps_in_common(before: Config, after: Config) -> float:
  """For how many steps two runs' configs with one kind of schedule have the same rates."""
  if len({warmup_steps(each.optimizer, each.steps) for each in (before, after)}) > 1:
    return 0
  if after.optimizer.schedule == "constant" or plugins.is_custom(after.optimizer.schedule):
    return math.inf
  return min(decay_start(each.optimizer, each.steps) for each in (before, after))


class Rates(NamedTuple):
  """The schedule's numbers. They are operands of the step, so that a sweep compiles it once."""

  peak: Float[ArrayLike, ""]
  warmup: Int[ArrayLike, ""]
  decay_start: Int[ArrayLike, ""]
  steps: Int[ArrayLike, ""]

  @classmethod
  def of(cls, settings: Config, steps: int) -> "Rates":
    counts = warmup_steps(settings, steps), decay_start(settings, steps), steps
    return cls(np.float32(settings.learning_rate), *map(np.int32, counts))


def make_schedule(shape: Any, rates: Rates) -> optax.Schedule:
  """A linear warm-up from 0, then a fall from the peak (in BERT's code it starts lower)."""
  chosen = plugins.load("optimizer.schedule", shape, _FALLS)
  if plugins.is_custom(shape):
    return chosen
  peak, warmup, start, steps = map(jnp.asarray, rates)

  def schedule(count: Any) -> Float[Array, ""]:
    left = jnp.clip((steps - count) / jnp.maximum(steps - start, 1), 0, 1)
    return peak * jnp.where(count < warmup, count / jnp.maximum(warmup, 1), chosen(left))

  return schedule
