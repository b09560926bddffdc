"""The bodies of XLNet's fused kernels: flash attention for the content stream.

A tile of T queries and T keys spans 2T - 1 distances, which lie in two tiles of the table: a lower
one for keys before the diagonal, and an upper one, which is the next key tile's lower. Each query
is scored against both, and its row is then rolled into place.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from plmx.kernels import triton
from plmx.kernels.attention import NEVER
from plmx.kernels.dropout import keep_pairs
from plmx.kernels.triton import Ref, dot, dot_rows

_ZERO = np.float32(0)


class Side(NamedTuple):
  """What the kernels know of each query, or of each key."""

  segments: Ref
  types: Ref
  times: Ref
  dropout_bits: Ref | None


class Queries(NamedTuple):
  """Each with its bias added, and scaled."""

  by_content: Ref
  by_distance: Ref
  by_type: Ref  # A number: what a key of the query's own type gains.


@dataclasses.dataclass(frozen=True)
class Plan:
  tile: int
  query_tiles: int
  key_tiles: int
  rate: float
  interpret: bool

  def at(self, tile: Any) -> Any:
    return pl.ds(tile * self.tile, self.tile)

  def lower(self, query_tile: Any, key_tile: Any) -> Any:
    """Where their lower tile of distances lies in the table."""
    return self.at(self.query_tiles - 1 - query_tile + key_tile)

  def _iota(self, axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, (self.tile, self.tile), axis)

  @property
  def is_upper(self) -> Bool[Array, "T T"]:
    """Before the roll."""
    return self._iota(0) + self._iota(1) < self.tile

  def roll(self, x: Float[Array, "T T"], scratch: Ref, sign: int) -> Float[Array, "T T"]:
    """Row i by i places. Triton cannot move lanes, so it goes through the program's own memory."""
    rows, columns = self._iota(0), self._iota(1)
    triton.barrier(self.interpret)
    scratch[...] = x
    triton.barrier(self.interpret)
    return scratch[rows, (columns - sign * rows) & (self.tile - 1)]

  def drop(self, x: Float[Array, "T T"], queries: Side, keys: Side) -> Float[Array, "T T"]:
    if not self.rate:
      return x
    keep = keep_pairs(queries.dropout_bits, keys.dropout_bits, self.rate)  # type: ignore[arg-type]
    return jnp.where(keep, x * (1 / (1 - self.rate)), _ZERO)


def _load(refs: Any, where: Any = ...) -> Any:
  return type(refs)(*(None if ref is None else ref[where] for ref in refs))


def _shares_type(queries: Side, keys: Side) -> Bool[Array, "T T"]:
  return queries.types[:, None] == keys.types[None]


def _scores(
  plan: Plan, query: Queries, queries: Side, key: Array, keys: Side, both: tuple, scratch: Ref
) -> Float[Array, "T T"]:
  """`both` holds the queries' products with the lower and the upper tile of distances."""
  scores = plan.roll(jnp.where(plan.is_upper, both[1], both[0]), scratch, 1)
  scores += dot_rows(query.by_content, key)
  scores += jnp.where(_shares_type(queries, keys), query.by_type[:, None], _ZERO)
  visible = queries.segments[:, None] == keys.segments[None]
  return jnp.where(visible & (keys.times[None] <= queries.times[:, None]), scores, NEVER)


def forward(
  plan: Plan,
  query_refs: Queries,
  query_side: Side,
  key_ref: Ref,
  value_ref: Ref,
  key_side: Side,
  table: Ref,
  out_ref: Ref,
  log_total_ref: Ref,
  scratch: Ref,
) -> None:
  query, queries, own = _load(query_refs), _load(query_side), pl.program_id(0)

  def visit(tile: Array, state: tuple) -> tuple:
    (mixture, peak, total, lower), at = state, plan.at(tile)
    upper, keys = dot_rows(query.by_distance, table[plan.lower(own, tile + 1)]), _load(key_side, at)
    scores = _scores(plan, query, queries, key_ref[at], keys, (lower, upper), scratch)
    new_peak = jnp.maximum(peak, scores.max(-1))
    weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
    mixture = mixture * decay[:, None] + dot(plan.drop(weights, queries, keys), value_ref[at])
    return mixture, new_peak, total * decay + weights.sum(-1), upper

  # The peak starts far above a hidden score, so hidden keys weigh 0 even where all are hidden.
  peak, total = jnp.full(plan.tile, -1e20, jnp.float32), jnp.zeros(plan.tile, jnp.float32)
  lower = dot_rows(query.by_distance, table[plan.lower(own, 0)])
  start = jnp.zeros(out_ref.shape, jnp.float32), peak, total, lower
  mixture, peak, total, _ = lax.fori_loop(0, plan.key_tiles, visit, start)
  total = jnp.where(total > 0, total, np.float32(1))
  out_ref[...] = (mixture / total[:, None]).astype(out_ref.dtype)
  log_total_ref[...] = peak + jnp.log(total)


class Pull(NamedTuple):
  """What the backward pass knows of each query."""

  d_out: Ref
  log_total: Ref
  baseline: Ref  # d_out . out


def _pull_back(
  plan: Plan, scores: Array, pull: Pull, value: Array, queries: Side, keys: Side
) -> tuple[Float[Array, "T T"], Float[Array, "T T"]]:
  """The weights after dropout, and the scores' gradient."""
  weights = jnp.exp(scores - pull.log_total[:, None])
  kept = plan.drop(weights, queries, keys)
  return kept, kept * dot_rows(pull.d_out, value) - weights * pull.baseline[:, None]


def query_gradient(
  plan: Plan,
  query_refs: Queries,
  query_side: Side,
  pull_refs: Pull,
  key_ref: Ref,
  value_ref: Ref,
  key_side: Side,
  table: Ref,
  d_query_refs: Queries,
  scratch: Ref,
  d_table: Ref,
) -> None:
  """Also adds this tile's share to the table's gradient, which all of a row's programs write."""
  query, queries, pull = _load(query_refs), _load(query_side), _load(pull_refs)
  own = pl.program_id(0)

  def settle(tile: Any, d_products: Float[Array, "T T"]) -> Float[Array, "T K"]:
    """Once both key tiles that read a tile of distances have given their part."""
    at = plan.lower(own, tile)
    triton.atomic_add(d_table, at, dot(d_products.T, query.by_distance))
    return dot(d_products, table[at])

  def visit(tile: Array, state: tuple) -> tuple:
    (d_query, lower, d_lower), at = state, plan.at(tile)
    upper, keys = dot_rows(query.by_distance, table[plan.lower(own, tile + 1)]), _load(key_side, at)
    scores = _scores(plan, query, queries, key := key_ref[at], keys, (lower, upper), scratch)
    _, d_scores = _pull_back(plan, scores, pull, value_ref[at], queries, keys)
    unrolled = plan.roll(d_scores, scratch, -1)
    d_query = Queries(
      d_query.by_content + dot(d_scores, key),
      d_query.by_distance + settle(tile, d_lower + jnp.where(plan.is_upper, _ZERO, unrolled)),
      d_query.by_type + jnp.where(_shares_type(queries, keys), d_scores, _ZERO).sum(-1),
    )
    return d_query, upper, jnp.where(plan.is_upper, unrolled, _ZERO)

  zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
  lower = dot_rows(query.by_distance, table[plan.lower(own, 0)])
  start = Queries(*(zeros(ref.shape) for ref in d_query_refs)), lower, zeros(lower.shape)
  d_query, _, d_last = lax.fori_loop(0, plan.key_tiles, visit, start)
  d_query = d_query._replace(by_distance=d_query.by_distance + settle(plan.key_tiles, d_last))
  for ref, values in zip(d_query_refs, d_query, strict=True):
    ref[...] = values.astype(ref.dtype)


def key_gradient(
  plan: Plan,
  query_refs: Queries,
  query_side: Side,
  pull_refs: Pull,
  key_ref: Ref,
  value_ref: Ref,
  key_side: Side,
  table: Ref,
  d_key_ref: Ref,
  d_value_ref: Ref,
  scratch: Ref,
) -> None:
  key, value, keys, own = key_ref[...], value_ref[...], _load(key_side), pl.program_id(0)

  def visit(tile: Array, state: tuple) -> tuple:
    query, queries, pull = (_load(r, plan.at(tile)) for r in (query_refs, query_side, pull_refs))
    both = tuple(dot_rows(query.by_distance, table[plan.lower(tile, own + n)]) for n in (0, 1))
    scores = _scores(plan, query, queries, key, keys, both, scratch)
    kept, d_scores = _pull_back(plan, scores, pull, value, queries, keys)
    return state[0] + dot(d_scores.T, query.by_content), state[1] + dot(kept.T, pull.d_out)

  start = (jnp.zeros(key.shape, jnp.float32),) * 2
  d_key, d_value = lax.fori_loop(0, plan.query_tiles, visit, start)
  d_key_ref[...], d_value_ref[...] = d_key.astype(key.dtype), d_value.astype(value.dtype)
