"""The work between matrix products, each piece one function of a row.

Each is checkpointed: the backward pass recomputes it from its 16-bit inputs, which is cheaper than
storing and reading back its float32 intermediates.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, UInt32

from plmx.kernels.dropout import dropout


def layer_norm(
  x: Float[Array, "... D"],
  scale: Float[Array, "D"],
  offset: Float[Array, "D"],
  epsilon: float,
  dtype: DTypeLike,
) -> Float[Array, "... D"]:
  """Computed in float32, whatever the type of `x`."""
  x = x.astype(jnp.float32)
  centred = x - x.mean(-1, keepdims=True)
  unit = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + epsilon)
  return (unit * scale + offset).astype(dtype)


@functools.partial(jax.checkpoint, static_argnums=(6, 7))
def add_and_norm(
  x: Float[Array, "B L D"],
  update: Float[Array, "B L D"],
  bias: Float[Array, "D"],
  scale: Float[Array, "D"],
  offset: Float[Array, "D"],
  keys: UInt32[Array, "B L"] | None,
  rate: float,
  epsilon: float,
) -> Float[Array, "B L D"]:
  """LayerNorm(x + dropout(update + bias))."""
  return layer_norm(x + dropout(update + bias, rate, keys), scale, offset, epsilon, x.dtype)


@functools.partial(jax.checkpoint, static_argnums=(2,))
def bias_and_gelu(
  x: Float[Array, "... F"], bias: Float[Array, "F"], tanh_form: bool
) -> Float[Array, "... F"]:
  """GELU(x + bias). Released checkpoints need one form or the other."""
  y = x + bias
  exact = 0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))
  return (jax.nn.gelu(y, approximate=True) if tanh_form else exact).astype(x.dtype)


class RowKernels(NamedTuple):
  """By default, the portable forms."""

  add_and_norm: Callable = add_and_norm
  bias_and_gelu: Callable = bias_and_gelu
  layer_norm: Callable = layer_norm
