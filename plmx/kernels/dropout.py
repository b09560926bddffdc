"""Counter-based dropout.

A mask is a hash of (sequence key, position, layer, site, head or feature). It is therefore the same
on any number of devices, in any micro-batch and in every back end, and a backward pass can
recompute it instead of storing it.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

GOLDEN = np.uint32(0x9E3779B1)
MIXERS = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


@jax.jit  # Traced once for each shape, and not at each of its many uses.
def _mix(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
  """MurmurHash3's finaliser: a bijection in which every input bit reaches every output bit."""
  bits = (bits ^ (bits >> 16)) * MIXERS[0]
  bits = (bits ^ (bits >> 13)) * MIXERS[1]
  return bits ^ (bits >> 16)


def fold_in(seeds: UInt32[Array, "..."], data: Int[ArrayLike, "..."]) -> UInt32[Array, "..."]:
  """New seeds that are independent for each value of `data`; the two broadcast."""
  return _mix(seeds + _mix(jnp.asarray(data, jnp.uint32) + GOLDEN))


def threshold(rate: float) -> np.uint32:
  return np.uint32(int(rate * 2**32))


def keep_features(
  seeds: UInt32[Array, "..."], features: Int[Array, "D"], rate: float
) -> Bool[Array, "... D"]:
  return fold_in(seeds[..., None], features) >= threshold(rate)


def dropout(
  x: Float[Array, "#B L D"], rate: float, seeds: UInt32[Array, "B L"] | None
) -> Float[Array, "#B L D"]:
  """Zeroes features at `rate` and scales the rest up. Without seeds, as in evaluation, a no-op."""
  if seeds is None or rate == 0:
    return x
  keep = keep_features(seeds, jnp.arange(x.shape[-1]), rate)
  return (x.astype(jnp.float32) * keep / (1 - rate)).astype(x.dtype)


def keep_pairs(
  row_bits: UInt32[Array, "... I"], column_bits: UInt32[Array, "... J"], rate: float
) -> Bool[Array, "... I J"]:
  """Which (row, column) pairs survive; swapping the two arguments transposes the mask.

  This is tabulation hashing: both sides are already random, so one XOR makes any three pairs
  independent, and the product breaks the tie between the four corners of a rectangle. It costs two
  operations a pair, which matters inside an attention kernel.
  """
  return keep_crossed(row_bits[..., :, None] ^ column_bits[..., None, :], rate)


def keep_crossed(crossed: UInt32[Array, "..."], rate: float) -> Bool[Array, "..."]:
  """`keep_pairs`, from the XOR of the two sides."""
  return crossed * GOLDEN >= threshold(rate)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionDropout:
  """Dropout on attention probabilities, as one random integer per head and token."""

  query_bits: UInt32[Array, "B H Lq"]
  key_bits: UInt32[Array, "B H Lk"]
  rate: float = dataclasses.field(metadata={"static": True})

  @classmethod
  def from_seeds(
    cls,
    query_seeds: UInt32[Array, "B Lq"],
    key_seeds: UInt32[Array, "B Lk"],
    num_heads: int,
    rate: float,
  ) -> "AttentionDropout":
    heads = jnp.arange(num_heads)[:, None]
    return cls(
      fold_in(query_seeds[:, None], 2 * heads), fold_in(key_seeds[:, None], 2 * heads + 1), rate
    )

  def of_queries(self, which: slice) -> "AttentionDropout":
    return dataclasses.replace(self, query_bits=self.query_bits[..., which])

  def __call__(self, probabilities: Float[Array, "B H Lq Lk"]) -> Float[Array, "B H Lq Lk"]:
    keep = keep_pairs(self.query_bits, self.key_bits, self.rate)
    return jnp.where(keep, probabilities / (1 - self.rate), 0)
