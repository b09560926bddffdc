"""Mixed precision: the type for a device, and what happens when a gradient is not finite."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_FIRST_SCALE = 2.0**15
_STEPS_TO_DOUBLE = 1000


def automatic_dtype(device: Any) -> str:
  """bfloat16 where the hardware has it, float16 on older GPUs, and float32 on a CPU."""
  if device.platform == "cpu":
    return "float32"
  capability = str(getattr(device, "compute_capability", ""))
  is_old_nvidia = capability.replace(".", "").isdigit() and float(capability) < 8
  return "float16" if is_old_nvidia else "bfloat16"


def exact_products(dtype: str) -> contextlib.AbstractContextManager:
  """By default, a GPU multiplies float32 with 11 bits of each number, and a TPU with 8."""
  return jax.default_matmul_precision("highest") if dtype == "float32" else contextlib.nullcontext()


class Guard(NamedTuple):
  """The loss scale, which stays 1 except in float16, and a count of skipped steps."""

  scale: Float[Array, ""]
  good_in_a_row: Int[Array, ""]
  skipped_in_a_row: Int[Array, ""]
  skipped: Int[Array, ""]

  @classmethod
  def start(cls, dtype: str) -> "Guard":
    zero = jnp.zeros((), jnp.int32)
    return cls(jnp.float32(_FIRST_SCALE if dtype == "float16" else 1), zero, zero, zero)

  def after(self, finite: Bool[Array, ""], dtype: str) -> "Guard":
    """Halves the scale on an overflow, and doubles it after 1,000 steps without one."""
    good, scale = jnp.where(finite, self.good_in_a_row + 1, 0), self.scale
    if dtype == "float16":
      grown = jnp.where(good % _STEPS_TO_DOUBLE == 0, scale * 2, scale)
      scale = jnp.where(finite, grown, jnp.maximum(scale / 2, 1))
    return Guard(
      scale, good, jnp.where(finite, 0, self.skipped_in_a_row + 1), self.skipped + ~finite
    )
