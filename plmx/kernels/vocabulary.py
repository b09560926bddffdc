"""Cross-entropy over a vocabulary, which never stores an array of float32 logits.

Each pass widens the 16-bit products as it reads them, and the backward pass is one elementwise
expression. XLA fuses those by itself, on every platform.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Scores = tuple[Float[Array, "..."], Int[Array, "..."]]  # The loss, and the likeliest word.


@jax.custom_vjp
def word_losses(
  products: Float[Array, "... V"], bias: Float[Array, "V"], targets: Int[Array, "..."]
) -> Scores:
  """For the logits products + bias."""
  return _forward(products, bias, targets)[0]


def _forward(products: Array, bias: Array, targets: Array) -> tuple[Scores, tuple]:
  logits, words = products + bias, jnp.arange(len(bias))
  peak = logits.max(-1, keepdims=True)
  likeliest = jnp.where(logits == peak, words, len(bias)).min(-1)  # A CPU's argmax is slow.
  log_total = peak[..., 0] + jnp.log(jnp.exp(logits - peak).sum(-1))
  own = jnp.where(targets[..., None] == words, logits, 0).sum(-1)  # In the same pass.
  return (log_total - own, likeliest), (products, bias, targets, log_total)


def _backward(saved: tuple, gradients: tuple) -> tuple:
  products, bias, targets, log_total = saved
  is_target = targets[..., None] == jnp.arange(len(bias))
  d_logits = (jnp.exp(products + bias - log_total[..., None]) - is_target) * gradients[0][..., None]
  return d_logits.astype(products.dtype), d_logits.reshape(-1, len(bias)).sum(0), None


word_losses.defvjp(_forward, _backward)
