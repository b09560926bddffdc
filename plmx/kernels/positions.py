"""Relative positions: NEZHA's sinusoids, the learned kinds of other encoders, and rotary ones.

Write T(r) for the sinusoid row of r. By the angle-addition rules, T(j - a) is T(j) with each
(sin, cos) pair turned by an angle that depends on a alone. With R_a that rotation:

    q . T(j - a)          =  (R_a q) . T(j)
    sum_j p_j T(j - a)    =  R_a^-1 sum_j p_j T(j)

So the fast back ends need only products with one [L, K] table, never an [L, L, K] tensor.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

NUM_BUCKETS = 32
# The least distance in each bucket after 0's: one each up to 8, then growing evenly towards 128.
_BUCKET_STARTS = (*range(1, 9), 12, 16, 23, 32, 46, 64, 91)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sinusoids:
  """NEZHA's functional relative positions (arXiv 1909.00204).

  With `clip` = C, a key at j seen from i gets T(clip(j - i, -C, C) + C), as in the released code.
  With `clip` = None it gets T(j - i), as in the paper. Weights suit only the form they learned.
  """

  clip: int | None


class LearnedDistances(NamedTuple):
  """One learned row for each distance from -C to C (Shaw et al., arXiv 1803.02155)."""

  for_keys: Float[Array, "R K"]
  for_values: Float[Array, "R K"]


class DistanceBiases(NamedTuple):
  """A learned score for each head and bucket of distances, as in T5 and MPNet."""

  table: Float[Array, "32 H"]

  def scores(self, distances: Int[Array, "Lq Lk"]) -> Float[Array, "H Lq Lk"]:
    """Keys to the left take the first half of the buckets."""
    buckets = jnp.where(distances > 0, NUM_BUCKETS // 2, 0)
    for start in _BUCKET_STARTS:
      buckets += jnp.abs(distances) >= start
    return jnp.asarray(self.table)[buckets].transpose(2, 0, 1)


def by_pair(by_distance: Float[Array, "B H L R"]) -> Float[Array, "B H L N"]:
  """Entry (i, L - i + j) for each (i, j): read with rows one shorter, each starts one earlier."""
  *outer, length, width = by_distance.shape
  flat = by_distance.reshape(*outer, length * width)[..., length:]
  return flat.reshape(*outer, length, width - 1)[..., : width - length]


def log_buckets(count: int, longest: int) -> Int[np.ndarray, "R"]:
  """DeBERTa's row for each distance from -longest to longest, with `count` rows on either side.

  Half of them hold one distance each, and the rest grow evenly towards `longest`.
  """
  near, distances = count // 2, np.arange(-longest, longest + 1)
  share = np.log(np.maximum(abs(distances), near) / near) / np.log((longest - 1) / near)
  far = np.sign(distances) * (near + np.ceil(share * (near - 1)).astype(int))
  return np.clip(np.where(abs(distances) <= near, distances, far) + count, 0, 2 * count - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DistanceVectors:
  """DeBERTa's query and key for each bucket of distances, to meet the tokens' own."""

  queries: Float[Array, "R H K"]
  keys: Float[Array, "R H K"]
  longest: int = dataclasses.field(metadata={"static": True})

  def scores(
    self, query: Float[Array, "B Lq H K"], key: Float[Array, "B Lk H K"]
  ) -> Float[Array, "B H Lq Lk"]:
    """Each token meets every distance once. A gather for each pair has a slow gradient."""
    buckets = jnp.asarray(log_buckets(len(self.keys) // 2, self.longest))

    def term(x: Array, table: Array, distances: Int[Array, "N"]) -> Float[Array, "B H L M"]:
      rows = table[buckets[jnp.clip(distances, -self.longest, self.longest) + self.longest]]
      return by_pair(jnp.einsum("bihk,rhk->bhir", x, rows, preferred_element_type=jnp.float32))

    places = jnp.arange(query.shape[1] + key.shape[1])
    of_queries = term(query, self.keys, key.shape[1] - places)
    return of_queries + term(key, self.queries, places - query.shape[1]).swapaxes(2, 3)


Relative = Sinusoids | LearnedDistances | DistanceBiases | DistanceVectors | None


def rotary_turns(length: int, width: int, base: float) -> Float[np.ndarray, "2 N J"]:
  """The cosines and sines for `rotated`. XLA would compute them anew for every head and layer."""
  # Each step is rounded as the authors round it, since far positions multiply any difference.
  frequencies = 1 / (base ** (np.arange(0, width, 2) / width)).astype(np.float32)
  angles = np.arange(length, dtype=np.float32)[:, None] * frequencies
  return np.stack([np.cos(angles), np.sin(angles)])


def rotated(
  x: Float[Array, "B L H K"], position_ids: Int[Array, "B L"], turns: Float[np.ndarray, "2 N J"]
) -> Float[Array, "B L H K"]:
  """Rotary positions (arXiv 2104.09864). Dimension i pairs with i + K/2."""
  cos, sin = (jnp.asarray(table)[position_ids][:, :, None] for table in turns)
  first, second = jnp.split(x, 2, -1)
  turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
  return turned.astype(x.dtype)


def sinusoid(positions: Int[np.ndarray, "*N"], width: int) -> Float[np.ndarray, "*N K"]:
  """T(position), with sin and cos interleaved. Float64 angles keep far positions exact."""
  angles = positions[..., None] * 10000.0 ** (-np.arange(0, width, 2) / width)
  pairs = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
  return pairs.reshape(*positions.shape, width).astype(np.float32)


def query_positions(num_queries: int, num_keys: int) -> Int[np.ndarray, "Lq"]:
  """Key j sits at position j. Queries line up with the last keys: prompts and memory come first."""
  return np.arange(num_keys - num_queries, num_keys)


class RotationTables(NamedTuple):
  """The constants of the identity above. R x = x * cos + (x @ swap) * sin; R^-1 negates sin."""

  cos: Float[np.ndarray, "Lq K"]
  sin: Float[np.ndarray, "Lq K"]
  swap: Float[np.ndarray, "K K"]
  keys: Float[np.ndarray, "Lk K"]
  edges: Float[np.ndarray, "2 K"]  # The rows of keys clipped on the left, and on the right.


def rotation_tables(
  relative: Sinusoids, queries: Int[np.ndarray, "Lq"], keys: Int[np.ndarray, "Lk"], width: int
) -> RotationTables:
  """The tables for queries and keys at the given positions."""
  offset = relative.clip or 0
  angles = sinusoid(queries - offset, width)
  return RotationTables(
    cos=np.repeat(angles[:, 1::2], 2, axis=1),
    sin=np.repeat(angles[:, 0::2], 2, axis=1),
    swap=np.kron(np.eye(width // 2), [[0, -1], [1, 0]]).astype(np.float32),
    keys=sinusoid(keys, width),
    edges=sinusoid(np.array([0, 2 * offset]), width),
  )
