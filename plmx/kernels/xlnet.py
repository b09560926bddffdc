"""XLNet's two-stream attention (arXiv 1906.08237), and its reference.

Who sees whom is one number for each token, its rank in the permutation. Context comes first and all
at once, then targets and functional tokens one by one. The content stream sees every token whose
rank is no higher than its own. The query stream sees only lower ones, and so never the token that
it predicts.

With M tokens of memory and P targets there are Q = L + P queries, N = M + L keys and R = M + 2L
distances. `query` holds the content stream's L rows, then a row for each of the `targets`. A query
with no key to see gives zeros; an even spread would read its own answer.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from plmx.kernels.attention import masked_softmax
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import by_pair


class MaskInputs(NamedTuple):
  """Of each key: M of memory, then L tokens."""

  segments: Int[Array, "B N"]  # Tokens see only their own segment; 0 is padding.
  types: Int[Array, "B N"]
  ranks: Int[Array, "B N"]


class Relative(NamedTuple):
  """A layer's terms for position and token type."""

  distances: Float[Array, "#B R H K"]  # The projected sinusoids of `distances()`.
  content_bias: Float[Array, "H K"]
  distance_bias: Float[Array, "H K"]
  type_bias: Float[Array, "H K"]
  type_vectors: Float[Array, "2 H K"]  # For keys of the query's own type, and of another.


def distances(memory_length: int, length: int) -> Int[np.ndarray, "R"]:
  """Query minus key. Query i and key j, which counts memory too, find theirs in row L - i + j."""
  return np.arange(memory_length + length, -length, -1)


def permutation_ranks(
  is_context: Bool[Array, "B L"], shuffled: Int[Array, "B L"], reuse_length: int
) -> Int[Array, "B L"]:
  """The reuse part comes wholly before the rest, or memory would carry the next step's answers."""
  length = shuffled.shape[1]
  part = jnp.arange(length) >= reuse_length
  return part * (length + 1) + jnp.where(is_context, 0, shuffled + 1)


def visibility(
  mask: MaskInputs, places: Int[Array, "B Q"], strictly_earlier: Bool[Array, "Q"] | bool
) -> tuple[Bool[Array, "B Q N"], Bool[Array, "B Q N"]]:
  """For queries at these `places` among the keys: which they see, and which share their type."""
  segments, types, ranks = (jnp.take_along_axis(x, places, axis=1) for x in mask)
  # Padding reads the first segment, as in the released models. Nothing reads padding.
  visible = jnp.maximum(segments, 1)[..., None] == mask.segments[:, None]
  visible &= mask.ranks[:, None] <= (ranks - strictly_earlier)[..., None]
  return visible, types[..., None] == mask.types[:, None]


_scores = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def reference_two_stream(
  query: Float[Array, "B Q H K"],
  key: Float[Array, "B N H K"],
  value: Float[Array, "B N H W"],
  targets: Int[Array, "B P"],
  mask: MaskInputs,
  relative: Relative,
  dropout: AttentionDropout | None = None,
) -> Float[Array, "B Q H W"]:
  """As in the paper: e_ij = ((q + u) . k_j + (q + v) . r_(i-j) + (q + b) . s_ij) / √K."""
  rows, num_queries, _, width = query.shape
  length, num_keys = num_queries - targets.shape[1], key.shape[1]
  at = jnp.concatenate([jnp.tile(jnp.arange(length), (rows, 1)), targets], axis=1)
  visible, same_type = visibility(mask, at + num_keys - length, jnp.arange(num_queries) >= length)
  table = jnp.broadcast_to(relative.distances, (rows, *relative.distances.shape[1:]))
  r = jax.vmap(lambda table, i: table[length - i[:, None] + jnp.arange(num_keys)])(table, at)
  s = jnp.where(same_type[..., None, None], *relative.type_vectors)
  scores = (
    _scores("bihk,bjhk->bhij", query + relative.content_bias, key)
    + _scores("bihk,bijhk->bhij", query + relative.distance_bias, r)
    + _scores("bihk,bijhk->bhij", query + relative.type_bias, s)
  )
  weights = masked_softmax(scores * width**-0.5, visible[:, None], dropout)
  return jnp.einsum("bhij,bjhk->bihk", weights.astype(value.dtype), value)


def _slices(x: Float[Array, "B H P W"], starts: Int[Array, "B P"], size: int) -> Array:
  one = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=size, axis=1)
  return jax.vmap(jax.vmap(one, in_axes=(1, 0), out_axes=1))(x, starts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _shift_targets(
  by_distance: Float[Array, "B H P R"], targets: Int[Array, "B P"], length: int
) -> Float[Array, "B H P N"]:
  """`by_pair` for rows at any positions. Its gradient is slices too, where JAX's would scatter."""
  return _slices(by_distance, length - targets, by_distance.shape[-1] - length)


def _unshift_targets(length: int, targets: Array, gradient: Array) -> tuple[Array, None]:
  padded = jnp.pad(gradient, ((0, 0), (0, 0), (0, 0), (length, length)))
  return _slices(padded, targets, gradient.shape[-1] + length), None


_shift_targets.defvjp(
  lambda x, targets, length: (_shift_targets(x, targets, length), targets), _unshift_targets
)


@jax.checkpoint
def _mix(
  scores: Float[Array, "B H Q N"],
  value: Float[Array, "B N H K"],
  visible: Bool[Array, "B Q N"],
  dropout: AttentionDropout | None,
) -> Float[Array, "B Q H K"]:
  """Checkpointed: only the 16-bit scores are kept, not the float32 softmax and dropout's mask."""
  weights = masked_softmax(scores, visible[:, None], dropout)
  return jnp.einsum("bhij,bjhk->bihk", weights.astype(value.dtype), value)


def biased_queries(
  query: Float[Array, "B Q H K"], relative: Relative
) -> tuple[Float[Array, "B Q H K"], Float[Array, "B Q H K"], Float[Array, "B H Q"]]:
  """Scaled: for keys, for distances, and the score that a key of their own type gains."""
  biases = relative.content_bias, relative.distance_bias, relative.type_bias
  by_content, by_distance, by_type = (
    ((query + bias) * query.shape[-1] ** -0.5).astype(query.dtype) for bias in biases
  )
  # Softmax ignores what all keys share, so only the difference of the two vectors counts.
  own, other = relative.type_vectors
  return by_content, by_distance, (by_type * (own - other)).sum(-1).transpose(0, 2, 1)


def _xla_stream(
  key: Float[Array, "B N H K"],
  value: Float[Array, "B N H K"],
  mask: MaskInputs,
  relative: Relative,
  query: Float[Array, "B Q H K"],
  targets: Int[Array, "B Q"] | None,
  dropout: AttentionDropout | None,
) -> Float[Array, "B Q H K"]:
  """The query stream at `targets`, or with None the content stream."""
  length = relative.distances.shape[1] - key.shape[1]
  at = jnp.tile(jnp.arange(length), (len(query), 1)) if targets is None else targets
  visible, same_type = visibility(mask, at + key.shape[1] - length, targets is not None)
  by_content, by_distance, by_type = biased_queries(query, relative)
  products = jnp.einsum("bihk,brhk->bhir", by_distance, relative.distances)
  shifted = by_pair(products) if targets is None else _shift_targets(products, at, length)
  scores = jnp.einsum("bihk,bjhk->bhij", by_content, key).astype(jnp.float32)
  scores += shifted + jnp.where(same_type[:, None], by_type[..., None], 0)
  return _mix(scores.astype(query.dtype), value, visible, dropout)


def each_stream(
  attend: Callable[..., Array],
  query: Float[Array, "B Q H K"],
  targets: Int[Array, "B P"],
  dropout: AttentionDropout | None,
) -> Float[Array, "B Q H K"]:
  """`attend(query, None, dropout)` for the content stream, then with the targets for the other."""
  length = query.shape[1] - targets.shape[1]
  streams: list[tuple[slice, Array | None]] = [(slice(length), None)]
  if targets.shape[1]:
    streams.append((slice(length, None), targets))
  return jnp.hstack(
    [attend(query[:, part], at, dropout and dropout.of_queries(part)) for part, at in streams]
  )


@jax.jit
def xla_two_stream(
  query: Float[Array, "B Q H K"],
  key: Float[Array, "B N H K"],
  value: Float[Array, "B N H K"],
  targets: Int[Array, "B P"],
  mask: MaskInputs,
  relative: Relative,
  dropout: AttentionDropout | None = None,
) -> Float[Array, "B Q H K"]:
  """Scores each query against every distance once, and shifts the scores into place."""
  one_stream = functools.partial(_xla_stream, key, value, mask, relative)
  return each_stream(one_stream, query, targets, dropout)
