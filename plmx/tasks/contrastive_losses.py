"""SimCSE's contrastive loss and PromCSE's energy-based hinge, over a whole batch."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from plmx.kernels.attention import NEVER


def find_negatives(texts: UInt32[Array, "N V"], is_real: Bool[Array, "N"]) -> Bool[Array, "N C"]:
  """For each anchor, which positives and then which hard negatives it is pushed away from.

  `texts` are hashes. A copy of the anchor or of its positive is no negative, and neither is the
  positive of a copy of the anchor.
  """
  count, views = texts.shape
  candidates = texts[:, 1:].T.reshape(-1)
  is_copy = (texts[:, :2, None] == candidates).any(1)
  same_anchor = jnp.pad(texts[:, :1] == texts[:, 0], ((0, 0), (0, count * (views - 2))))
  return ~is_copy & ~same_anchor & jnp.tile(is_real, views - 1)


def anchor_losses(
  vectors: Float[Array, "N V D"],
  is_negative: Bool[Array, "N C"],
  temperature: float,
  margin: float,
  hard_negative_weight: float = 0.0,
) -> tuple[Float[Array, "N"], Float[Array, "N"]]:
  """Each anchor's cross-entropy, and its hinge on the raw cosine of its nearest negative."""
  count, _, width = vectors.shape
  units = vectors * jax.lax.rsqrt(jnp.maximum((vectors**2).sum(-1, keepdims=True), 1e-24))
  candidates = units[:, 1:].swapaxes(0, 1).reshape(-1, width)
  # The temperature multiplies any rounding by 20.
  cosines = jnp.matmul(units[:, 0], candidates.T, precision="highest")
  gaps = cosines - jnp.diagonal(cosines)[:, None]
  logits = gaps / temperature + hard_negative_weight * jnp.eye(count, len(candidates), count)
  contrast = jax.nn.softplus(jax.nn.logsumexp(jnp.where(is_negative, logits, NEVER), axis=1))
  return contrast, jax.nn.relu(margin + jnp.where(is_negative, gaps, NEVER).max(1))
