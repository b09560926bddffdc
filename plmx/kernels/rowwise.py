"""The work between matrix products, each piece a function of one token's vector.

The backward pass recomputes each from its 16-bit inputs, which is cheaper than storing and reading
back its float32 intermediates.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, DTypeLike, Float, Int, UInt32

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


def pre_norm(
  x: Float[Array, "B L D"], scale: Float[Array, "D"], offset: Float[Array, "D"], epsilon: float
) -> tuple[Float[Array, "B L D"], Float[Array, "B L D"]]:
  """LayerNorm(x), and x for the residual sum, so that one backward pass gets both gradients."""
  return layer_norm(x, scale, offset, epsilon, x.dtype), x


@functools.partial(jax.checkpoint, static_argnums=(6, 7))
def add_and_norm(
  x: Float[Array, "B L D"],
  update: Float[Array, "B L D"],
  bias: Float[Array, "D"],
  scale: Float[Array, "D"],
  offset: Float[Array, "D"],
  seeds: UInt32[Array, "B L"] | None,
  rate: float,
  epsilon: float,
) -> Float[Array, "B L D"]:
  """LayerNorm(x + dropout(update + bias))."""
  return layer_norm(x + dropout(update + bias, rate, seeds), scale, offset, epsilon, x.dtype)


Gate = tuple[Float[Array, "... F"], Float[Array, "F"]]  # A second product, and its bias.


@functools.partial(jax.checkpoint, static_argnums=(2,))
def bias_and_gelu(
  x: Float[Array, "... F"], bias: Float[Array, "F"], tanh_form: bool, gate: Gate | None = None
) -> Float[Array, "... F"]:
  """GELU(x + bias), times any gate. Released checkpoints need one form of GELU or the other."""
  y = x + bias
  exact = 0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))
  hidden = jax.nn.gelu(y, approximate=True) if tanh_form else exact
  return (hidden if gate is None else hidden * (gate[0] + gate[1])).astype(x.dtype)


class RowKernels(NamedTuple):
  """By default, the portable ones."""

  add_and_norm: Callable = add_and_norm
  bias_and_gelu: Callable = bias_and_gelu
  layer_norm: Callable = layer_norm
  pre_norm: Callable = pre_norm


Scores = tuple[Float[Array, "..."], Bool[Array, "..."]]  # The loss, and whether the target leads.


@jax.custom_vjp
def word_losses(
  products: Float[Array, "... V"], bias: Float[Array, "V"], targets: Int[Array, "..."]
) -> Scores:
  """Cross-entropy of the logits products + bias, which it never stores in float32.

  Each pass widens the 16-bit products as it reads them, and the backward pass is one elementwise
  expression. XLA fuses those by itself, on every platform.
  """
  return _forward(products, bias, targets)[0]


def _forward(products: Array, bias: Array, targets: Array) -> tuple[Scores, tuple]:
  logits = products + bias
  peak = logits.max(-1, keepdims=True)
  weights = jnp.exp(logits - peak)
  log_total = peak[..., 0] + jnp.log(weights.sum(-1))
  own = jnp.take_along_axis(products, targets[..., None], -1)[..., 0] + jnp.asarray(bias)[targets]
  # A tie is no right answer. Counting the leaders takes a CPU a fifth of the time of an argmax.
  leads = (own == peak[..., 0]) & (jnp.floor(weights).sum(-1) == 1)
  return (log_total - own, leads), (products, bias, targets, log_total)


def _backward(saved: tuple, gradients: tuple) -> tuple:
  products, bias, targets, log_total = saved
  is_target = targets[..., None] == jnp.arange(len(bias))
  d_logits = (jnp.exp(products + bias - log_total[..., None]) - is_target) * gradients[0][..., None]
  return d_logits.astype(products.dtype), d_logits.reshape(-1, len(bias)).sum(0), None


word_losses.defvjp(_forward, _backward)
