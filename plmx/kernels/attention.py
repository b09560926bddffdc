"""The attention back ends in plain JAX: the reference, the portable XLA one, and cuDNN's.

Every back end has the reference's signature. A query sees the keys of its own segment. Segment 0 is
padding, which sees and shows nothing, and a query with no key to see gives zeros. With a `window`,
which not all take, a query sees only the keys that are at most so many positions to either side.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from plmx.kernels import mesh, positions
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import (
  DistanceBiases,
  DistanceVectors,
  LearnedDistances,
  Relative,
  Sinusoids,
)

# Finite, because a row of -inf gives NaN. Typed, because Triton mistypes Python scalars in where().
MASK_VALUE = np.float32(-1e30)
_LEAST_BAND = 16  # Queries. Fewer make products too small to be fast.


class Biases(NamedTuple):
  query: Float[Array, "H K"]
  key: Float[Array, "H K"]
  value: Float[Array, "H K"]


def add_biases(vectors: Sequence[Float[Array, "B _ H K"]], biases: Biases | None) -> list[Array]:
  """To the queries, keys and values."""
  if biases is None:
    return list(vectors)
  # With the heads side by side, XLA leaves the sum to the product that made the vectors.
  return [
    (x.reshape(*x.shape[:2], -1) + bias.ravel().astype(x.dtype)).reshape(x.shape)
    for x, bias in zip(vectors, biases, strict=True)
  ]


def masked_softmax(
  scores: Float[Array, "B H Lq Lk"],
  visible: Bool[Array, "B 1 Lq Lk"],
  dropout: AttentionDropout | None,
) -> Float[Array, "B H Lq Lk"]:
  """Float32 probabilities over the keys that each query may see, after dropout."""
  probabilities = jax.nn.softmax(jnp.where(visible, scores.astype(jnp.float32), MASK_VALUE))
  probabilities = jnp.where(visible, probabilities, 0)
  return dropout(probabilities) if dropout else probabilities


def visible_keys(
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  window: int | None,
  keys_after: int = 0,
) -> Bool[Array, "B 1 Lq Lk"]:
  keys = key_segments[:, None, None, :]
  visible = (query_segments[:, None, :, None] == keys) & (keys > 0)
  if window is None:
    return visible
  distances = _distances(query_segments.shape[1], key_segments.shape[1], keys_after)
  return visible & (jnp.abs(distances) <= window)


_scores = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def _distances(num_queries: int, num_keys: int, keys_after: int = 0) -> Int[Array, "Lq Lk"]:
  """Key position minus query position. `keys_after` keys lie beyond the last query."""
  return (
    jnp.arange(num_keys) - jnp.arange(num_queries)[:, None] - (num_keys - keys_after - num_queries)
  )


def _pair_vectors(
  relative: Sinusoids | LearnedDistances, num_queries: int, num_keys: int, width: int
) -> tuple[Float[Array, "Lq Lk K"], Float[Array, "Lq Lk K"]]:
  """The vectors added to key j, and to value j, as query i sees them."""
  for_keys: Array | np.ndarray
  for_values: Array | np.ndarray
  if isinstance(relative, LearnedDistances):
    for_keys, for_values = relative
  elif relative.clip is None:
    reach = max(num_queries, num_keys)
    for_keys = for_values = positions.sinusoid(np.arange(-reach, reach + 1), width)
  else:
    for_keys = for_values = positions.sinusoid(np.arange(2 * relative.clip + 1), width)
  radius = len(for_keys) // 2
  rows = jnp.clip(_distances(num_queries, num_keys), -radius, radius) + radius
  return jnp.asarray(for_keys)[rows], jnp.asarray(for_values)[rows]


def attention_weights(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  relative: Relative = None,
  dropout: AttentionDropout | None = None,
  *,
  window: int | None = None,
) -> Float[Array, "B H Lq Lk"]:
  """As in the papers: p_i = softmax(q_i . (k_j + a_ij) / √K)."""
  width, scores = query.shape[-1], _scores("bihk,bjhk->bhij", query, key)
  if isinstance(relative, Sinusoids | LearnedDistances):
    for_keys, _ = _pair_vectors(relative, query.shape[1], key.shape[1], width)
    scores += _scores("bihk,ijk->bhij", query, for_keys.astype(query.dtype))
  if isinstance(relative, DistanceVectors):
    scores += relative.scores(query, key)
  scores *= width**-0.5
  if isinstance(relative, DistanceBiases):
    scores += relative.scores(_distances(query.shape[1], key.shape[1]))
  return masked_softmax(scores, visible_keys(query_segments, key_segments, window), dropout)


def reference_attention(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  value: Float[Array, "B Lk H K"],
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  relative: Relative = None,
  dropout: AttentionDropout | None = None,
  *,
  window: int | None = None,
) -> Float[Array, "B Lq H K"]:
  """As in the papers: z_i = sum_j p_ij (v_j + a_ij)."""
  segments, dtype = (query_segments, key_segments), query.dtype
  weights = attention_weights(query, key, *segments, relative, dropout, window=window).astype(dtype)
  mixed = jnp.einsum("bhij,bjhk->bihk", weights, value)
  if isinstance(relative, Sinusoids | LearnedDistances):
    _, for_values = _pair_vectors(relative, query.shape[1], key.shape[1], query.shape[-1])
    mixed += jnp.einsum("bhij,ijk->bihk", weights, for_values.astype(dtype))
  return mixed


def _rotate(
  x: Float[Array, "B H Lq K"], tables: positions.RotationTables, sign: int
) -> Float[Array, "B H Lq K"]:
  swapped = x @ tables.swap.astype(x.dtype)
  return (x * tables.cos + swapped * (sign * tables.sin)).astype(x.dtype)


def _all_pairs(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  value: Float[Array, "B Lk H K"],
  segments: tuple[Array, Array],
  dropout: AttentionDropout | None,
  *,
  relative: Sinusoids | None,
  window: int | None,
  keys_after: int = 0,
) -> Float[Array, "B Lq H K"]:
  """For sinusoids, products and selects only: a rotation up to the clip, and two rows beyond it."""
  dtype, (_, num_queries, _, width), num_keys = query.dtype, query.shape, key.shape[1]
  visible = visible_keys(*segments, window, keys_after)
  query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))  # Once, for all products.
  scores = _scores("bhik,bhjk->bhij", query, key)
  if relative is None:
    weights = masked_softmax(scores * width**-0.5, visible, dropout)
    return (weights.astype(dtype) @ value).swapaxes(1, 2)
  queries = positions.query_positions(num_queries, num_keys) - keys_after
  tables = positions.rotation_tables(relative, queries, np.arange(num_keys), width)
  key_rows, edges = tables.keys.astype(dtype), tables.edges.astype(dtype)
  distances = _distances(num_queries, num_keys, keys_after)
  sides = [] if relative.clip is None else [distances < -relative.clip, distances > relative.clip]

  term = _scores("bhik,jk->bhij", _rotate(query, tables, 1), key_rows)
  to_edges = _scores("bhik,sk->bhis", query, edges)
  for number, side in enumerate(sides):
    term = jnp.where(side, to_edges[..., number : number + 1], term)
  weights = masked_softmax((scores + term) * width**-0.5, visible, dropout)

  mixed = weights.astype(dtype) @ value
  if sides:
    mixed += jnp.stack([(weights * side).sum(-1) for side in sides], -1).astype(dtype) @ edges
    weights = jnp.where(sides[0] | sides[1], 0, weights)
  return (mixed + _rotate(weights.astype(dtype) @ key_rows, tables, -1)).swapaxes(1, 2)


def _query_bands(x: Array, axis: int, size: int, before: int) -> Array:
  """Splits `axis` into bands of `size`, after `before` places of padding."""
  padding = [(0, 0)] * x.ndim
  padding[axis] = before, -(before + x.shape[axis]) % size
  return jnp.pad(x, padding).reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _key_bands(x: Array, axis: int, size: int) -> Array:
  """For each band of queries, its own keys between those of its two neighbours."""
  padding = [(0, 0)] * (x.ndim + 1)
  padding[axis] = 1, 1
  bands = jnp.pad(_query_bands(x, axis, size, 0), padding)
  count = bands.shape[axis] - 2
  parts = [jax.lax.slice_in_dim(bands, n, n + count, axis=axis) for n in range(3)]
  return jnp.concatenate(parts, axis + 1)


@functools.partial(jax.jit, static_argnames="window")
def xla_attention(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  value: Float[Array, "B Lk H K"],
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  relative: Relative = None,
  dropout: AttentionDropout | None = None,
  *,
  window: int | None = None,
) -> Float[Array, "B Lq H K"]:
  """With a window, each band of queries meets only the keys near it, so memory is linear."""
  if not isinstance(relative, Sinusoids | None):
    raise TypeError("Learned relative positions have only the reference back end.")
  attend = functools.partial(_all_pairs, relative=relative, window=window)
  size, num_keys = max(window or 0, _LEAST_BAND), key.shape[1]
  # An export may leave the length open.
  if window is None or not isinstance(num_keys, int) or num_keys <= 4 * size:
    return attend(query, key, value, (query_segments, key_segments), dropout)

  before = num_keys - query.shape[1]  # Prompts have keys, but no queries.
  of_queries = functools.partial(_query_bands, size=size, before=before)
  of_keys = functools.partial(_key_bands, size=size)
  segments = of_queries(query_segments, 1), of_keys(key_segments, 1)
  vectors = of_queries(query, 1), of_keys(key, 1), of_keys(value, 1)
  bits = (of_queries(dropout.query_bits, 2), of_keys(dropout.key_bits, 2)) if dropout else ()

  def one_band(vectors: tuple, segments: tuple, bits: tuple) -> Float[Array, "B N H K"]:
    (query, key, value), own = vectors, dropout and AttentionDropout(bits[0], bits[1], dropout.rate)
    return attend(query, key, value, segments, own, keys_after=size)

  mixed = jax.vmap(one_band, (1, 1, 2), 1)(vectors, segments, bits)
  return mixed.reshape(len(mixed), -1, *query.shape[2:])[:, before:num_keys]


@functools.partial(jax.jit, static_argnames="window")
def cudnn_attention(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  value: Float[Array, "B Lk H K"],
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  relative: None = None,
  dropout: None = None,
  *,
  window: int | None = None,
) -> Float[Array, "B Lq H K"]:
  """Segments and windows go in as a dense mask. Without a GPU, JAX's own version stands in."""
  if relative is not None or dropout is not None:
    raise TypeError("cuDNN's attention takes no relative positions and no dropout.")

  def on_device(vectors: tuple[Array, Array, Array], segments: tuple[Array, Array]) -> Array:
    visible = visible_keys(*segments, window)
    # Its backward pass takes a mask only for even lengths.
    query, key, value = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in vectors)
    mask = jnp.pad(visible, [(0, 0), (0, 0), *((0, size % 2) for size in visible.shape[2:])])
    sees_any = mask.any(-1, keepdims=True)
    out = jax.nn.dot_product_attention(
      query,
      key,
      value,
      mask=mask | ~sees_any,
      implementation="cudnn" if mesh.platform() == "gpu" else "xla",
    )
    return jnp.where(sees_any.swapaxes(1, 2), out, 0)[:, : visible.shape[2]]

  run = mesh.per_device(on_device, ("BLH", "B"), "BLH")
  return run((query, key, value), (query_segments, key_segments))
