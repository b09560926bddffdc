"""The losses of an embedder, each over the vectors of a whole batch.

A row's V views are its anchor, its positive and its hard negatives. A row with fewer negatives than
others has copies of its positive in their place.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from plmx.kernels.attention import MASK_VALUE
from plmx.models.pooling import unit
from plmx.tasks.teacher import divergence


def is_given(texts: UInt32[Array, "N V"]) -> Bool[Array, "N W"]:
  """Which of a row's later views are no filling. `texts` are hashes."""
  return (texts[:, 1:] != texts[:, 1:2]) | (jnp.arange(texts.shape[1] - 1) == 0)


def find_negatives(texts: UInt32[Array, "N V"], is_real: Bool[Array, "N"]) -> Bool[Array, "N C"]:
  """For each anchor, which positives and then which hard negatives it is pushed away from.

  A copy of the anchor or of its positive is no negative, and neither is the positive of a copy of
  the anchor.
  """
  count, views = texts.shape
  candidates = texts[:, 1:].T.reshape(-1)
  is_copy = (texts[:, :2, None] == candidates).any(1)
  same_anchor = jnp.pad(texts[:, :1] == texts[:, 0], ((0, 0), (0, count * (views - 2))))
  return ~is_copy & ~same_anchor & (is_given(texts) & is_real[:, None]).T.reshape(-1)


def anchor_losses(
  vectors: Float[Array, "N V D"],
  is_negative: Bool[Array, "N C"],
  temperature: float,
  margin: float,
  hard_negative_weight: float = 0.0,
) -> tuple[Float[Array, "N"], Float[Array, "N"]]:
  """Each anchor's cross-entropy, and its hinge on the raw cosine of its nearest negative."""
  (count, views, width), units = vectors.shape, unit(vectors)
  candidates = units[:, 1:].swapaxes(0, 1).reshape(-1, width)
  # The temperature multiplies any rounding by 20.
  cosines = jnp.matmul(units[:, 0], candidates.T, precision="highest")
  gaps = cosines - jnp.diagonal(cosines)[:, None]
  # Also true of its own positive, which is never among its negatives.
  is_own = jnp.tile(jnp.eye(count), views - 1)
  logits = gaps / temperature + hard_negative_weight * is_own
  contrast = jax.nn.softplus(jax.nn.logsumexp(jnp.where(is_negative, logits, MASK_VALUE), axis=1))
  return contrast, jax.nn.relu(margin + jnp.where(is_negative, gaps, MASK_VALUE).max(1))


def _own_cosines(vectors: Float[Array, "N V D"]) -> Float[Array, "N W"]:
  units = unit(vectors)
  return (units[:, :1] * units[:, 1:]).sum(-1)


def ranking_loss(
  vectors: Float[Array, "N 2 D"],
  scores: Float[Array, "N"],
  is_real: Bool[Array, "N"],
  temperature: float,
) -> Float[Array, ""]:
  """CoSENT (Su, 2022): of any two pairs, that with the lower score should have the lower cosine."""
  logits = _own_cosines(vectors)[:, 0] / temperature
  is_lower = (scores[:, None] < scores) & is_real[:, None] & is_real
  return jax.nn.softplus(
    jax.nn.logsumexp(jnp.where(is_lower, logits[:, None] - logits, MASK_VALUE))
  )


def teacher_losses(
  vectors: Float[Array, "N V D"],
  scores: Float[Array, "N W"],
  given: Bool[Array, "N W"],
  temperature: float,
) -> Float[Array, "N"]:
  """How far each anchor's softmax over its own texts is from that of a teacher's `scores`."""
  ours, theirs = (
    jnp.where(given, x, MASK_VALUE) for x in (_own_cosines(vectors) / temperature, scores)
  )
  return divergence(ours, theirs, 1.0)
