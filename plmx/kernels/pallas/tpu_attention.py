"""Fused TPU attention, with the identity of `positions.py`.

A tile of queries meets all keys at once, since their scores fit in a TPU's fast memory. So there is
no running softmax, and the backward pass is one kernel that needs only the inputs. With a window, a
tile meets only the keys near it.

Heads narrower than the 128 lanes lie side by side, as they do in memory, and a head is picked by
zeroing the others. That costs the matrix unit nothing, and saves transposing and padding.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pallas_tpu
from jaxtyping import Array, Bool, Float, Int

from plmx.kernels import mesh, positions
from plmx.kernels.attention import MASK_VALUE
from plmx.kernels.dropout import AttentionDropout, keep_crossed
from plmx.kernels.positions import RotationTables, Sinusoids

_LANES = 128
_MOST_SCORES = 256 * 512


@dataclasses.dataclass(frozen=True)
class _Plan:
  tile: int
  width: int  # Of a head, padded.
  group: int  # Heads side by side.
  shift: int  # Query n has the position of key n + shift.
  scale: float
  rate: float
  relative: Sinusoids | None
  window: int | None
  interpret: bool


class _Operands(NamedTuple):
  """G counts groups of heads, and W is a group's lanes."""

  query: Float[Array, "B Lq G*W"]
  key: Float[Array, "B Lk G*W"]
  value: Float[Array, "B Lk G*W"]
  query_masks: Int[Array, "B G 1+group Lq"]  # Segments, then each head's dropout bits.
  key_masks: Int[Array, "B G 1+group Lk"]
  tables: Any


def _product(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
  axes = (((a_axis,), (b_axis,)), ((), ()))
  return lax.dot_general(a.astype(b.dtype), b, axes, preferred_element_type=jnp.float32)


def _column(row: Int[Array, "1 T"]) -> Int[Array, "T 1"]:
  """A TPU transposes only whole tiles."""
  return jnp.broadcast_to(row, (_LANES, row.shape[1])).T[:, :1]


def _keys_in_reach(plan: _Plan, num_keys: int) -> tuple[Any, Any]:
  """The first key that this program's queries meet, and the slice of them all, in whole lanes."""
  if plan.window is None:
    return 0, slice(None)
  whole_lanes, rest = divmod(plan.shift - plan.window, _LANES)
  count = min(pl.cdiv(rest + plan.tile + 2 * plan.window, _LANES) * _LANES, num_keys)
  first = jnp.clip(pl.program_id(2) * plan.tile + whole_lanes * _LANES, 0, num_keys - count)
  return first, pl.ds(pl.multiple_of(first, _LANES), count)


class _Tile:
  """One program's view: a tile of queries and the keys in its reach, for a group of heads."""

  def __init__(self, plan: _Plan, refs: _Operands) -> None:
    self.plan, self._refs = plan, refs
    first, self.reach = _keys_in_reach(plan, refs.key.shape[0])
    self.query, self.key, self.value = refs.query[...], refs.key[self.reach], refs.value[self.reach]
    self._tables = jax.tree.map(lambda ref: ref[...], refs.tables)
    if refs.tables is not None:
      self._tables = self._tables._replace(keys=refs.tables.keys[self.reach])
    self._visible = _column(refs.query_masks[:1]) == refs.key_masks[:1, self.reach]
    iota = functools.partial(lax.broadcasted_iota, jnp.int32, self._visible.shape)
    distance = iota(1) - iota(0) - (pl.program_id(2) * plan.tile + plan.shift - first)
    if plan.window is not None:
      self._visible &= jnp.abs(distance) <= plan.window
    self._sides: list[tuple[Array, Array]] = []
    if plan.relative and (clip := plan.relative.clip) is not None:
      edges = refs.tables.edges
      self._sides = [(distance < -clip, edges[:1]), (distance > clip, edges[1:])]

  def heads(self) -> Iterator[tuple[int, Callable[[Array], Array]]]:
    """Each head, with the function that zeroes the lanes of the others."""
    lanes, width = lax.broadcasted_iota(jnp.int32, self.query.shape, 1), self.plan.width
    for head in range(self.plan.group):
      own = (lanes >= head * width) & (lanes < (head + 1) * width)
      yield head, functools.partial(lambda own, x: jnp.where(own, x.astype(jnp.float32), 0), own)

  def _rotate(self, x: Float[Array, "T W"], sign: int) -> Float[Array, "T W"]:
    return x * self._tables.cos + _product(x, self._tables.swap, 1, 0) * (sign * self._tables.sin)

  def pair_products(self, x: Float[Array, "T W"], y: Float[Array, "Lk W"]) -> Float[Array, "T Lk"]:
    """x_i . (y_j + T(i, j))"""
    if self._tables is None:
      return _product(x, y, 1, 1)
    term = _product(self._rotate(x, 1), self._tables.keys, 1, 1)
    for is_clipped, edge in self._sides:
      term = jnp.where(is_clipped, (x * edge).sum(-1, keepdims=True), term)
    return term + _product(x, y, 1, 1)

  def mixture(self, weights: Float[Array, "T Lk"], y: Float[Array, "Lk W"]) -> Float[Array, "T W"]:
    """sum_j w_ij (y_j + T(i, j))"""
    total = _product(weights, y, 1, 0)
    if self._tables is None:
      return total
    for is_clipped, edge in self._sides:
      total += jnp.where(is_clipped, weights, 0).sum(-1, keepdims=True) * edge
      weights = jnp.where(is_clipped, 0, weights)
    return total + self._rotate(_product(weights, self._tables.keys, 1, 0), -1)

  def probabilities(self, query: Float[Array, "T W"]) -> Float[Array, "T Lk"]:
    scores = jnp.where(
      self._visible, self.pair_products(query, self.key) * self.plan.scale, MASK_VALUE
    )
    # The floor lies far above a hidden score, so hidden keys weigh 0 even where all are hidden.
    weights = jnp.exp(scores - jnp.maximum(scores.max(-1, keepdims=True), -1e20))
    total = weights.sum(-1, keepdims=True)
    return weights * (1 / jnp.where(total > 0, total, 1))

  def dropout(self, head: int) -> Callable[[Array], Array]:
    if not (rate := self.plan.rate):
      return lambda x: x
    bits = _column(self._refs.query_masks[1 + head : 2 + head])
    crossed = bits ^ self._refs.key_masks[1 + head : 2 + head, self.reach]
    keep: Bool[Array, "T Lk"] = keep_crossed(lax.bitcast_convert_type(crossed, jnp.uint32), rate)
    return lambda x: jnp.where(keep, x * (1 / (1 - rate)), 0)


def _forward_kernel(plan: _Plan, refs: _Operands, out_ref: Any) -> None:
  tile = _Tile(plan, refs)
  out = sum(
    own(tile.mixture(tile.dropout(head)(tile.probabilities(own(tile.query))), tile.value))
    for head, own in tile.heads()
  )
  out_ref[...] = jnp.asarray(out, out_ref.dtype)


def _backward_kernel(plan: _Plan, refs: _Operands, d_out_ref: Any, *results: Any) -> None:
  """The keys' and values' gradients add up over a row's tiles, in float32 scratch space."""
  (d_query_ref, d_key_ref, d_value_ref, key_sum, value_sum), tile = results, _Tile(plan, refs)

  @pl.when(pl.program_id(2) == 0)
  def _() -> None:
    key_sum[...], value_sum[...] = jnp.zeros_like(key_sum), jnp.zeros_like(value_sum)

  d_query, dtype = jnp.zeros(tile.query.shape, jnp.float32), tile.query.dtype
  for head, own in tile.heads():
    query, d_out, drop = own(tile.query), own(d_out_ref[...]), tile.dropout(head)
    probabilities = tile.probabilities(query)
    pulls = probabilities * drop(tile.pair_products(d_out, tile.value))
    d_scores = (pulls - probabilities * pulls.sum(-1, keepdims=True)) * plan.scale
    d_query += own(tile.mixture(d_scores, tile.key))
    key_sum[tile.reach] += _product(d_scores.T, query.astype(dtype), 1, 0)
    value_sum[tile.reach] += _product(drop(probabilities).T, d_out.astype(dtype), 1, 0)
  d_query_ref[...] = d_query.astype(dtype)

  @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
  def _() -> None:
    d_key_ref[...], d_value_ref[...] = key_sum[...].astype(dtype), value_sum[...].astype(dtype)


def _launch(plan: _Plan, operands: _Operands, d_out: Array | None = None) -> Any:
  rows, groups, mask_rows, num_queries = operands.query_masks.shape
  num_keys, lanes = operands.key.shape[1], plan.group * plan.width
  tiled = pl.BlockSpec((None, plan.tile, lanes), lambda row, group, tile: (row, tile, group))
  whole = pl.BlockSpec((None, num_keys, lanes), lambda row, group, _: (row, 0, group))
  table_specs: Any = None
  if operands.tables is not None:
    by_query: Any = pl.BlockSpec((plan.tile, lanes), lambda _, __, tile: (tile, 0))
    fixed: Any = [pl.BlockSpec(table.shape, lambda *_: (0, 0)) for table in operands.tables[2:]]
    table_specs = RotationTables(by_query, by_query, *fixed)
  query_masks = pl.BlockSpec((None, None, mask_rows, plan.tile), lambda b, g, tile: (b, g, 0, tile))
  key_masks = pl.BlockSpec((None, None, mask_rows, num_keys), lambda b, g, _: (b, g, 0, 0))
  specs: Any = (tiled, whole, whole, query_masks, key_masks, table_specs)
  shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands[:3]]
  is_forward = d_out is None
  kernel: Any = _forward_kernel if is_forward else _backward_kernel
  extra = [] if is_forward else [d_out]
  # So that the compiler can schedule around the kernel, and count it.
  products = 2 if is_forward else 5
  if operands.tables is not None:
    products += 2 if is_forward else 3
  keys_met = num_keys if plan.window is None else min(num_keys, plan.tile + 2 * plan.window)
  pairs = rows * groups * plan.group * num_queries * keys_met
  moved = (4 if is_forward else 7) * operands.key.size * operands.key.dtype.itemsize
  return pl.pallas_call(
    functools.partial(kernel, plan),
    out_shape=shapes[0] if is_forward else shapes,
    grid=(rows, groups, num_queries // plan.tile),
    in_specs=[_Operands(*specs), *[tiled] * len(extra)],
    out_specs=tiled if is_forward else [tiled, whole, whole],
    scratch_shapes=[] if is_forward else [pallas_tpu.VMEM((num_keys, lanes), jnp.float32)] * 2,
    compiler_params=pallas_tpu.CompilerParams(
      dimension_semantics=("parallel", "parallel", "arbitrary")
    ),
    cost_estimate=pl.CostEstimate(
      flops=2 * products * pairs * plan.width, transcendentals=pairs, bytes_accessed=moved
    ),
    interpret=plan.interpret,
    name=f"attention{kernel.__name__}",
  )(operands, *extra)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(plan: _Plan, operands: _Operands) -> Array:
  return _launch(plan, operands)


def _pull_back(plan: _Plan, operands: _Operands, d_out: Array) -> tuple[_Operands]:
  return (_Operands._make([*_launch(plan, operands, d_out), None, None, None]),)


_attend_tiles.defvjp(lambda plan, operands: (_launch(plan, operands), operands), _pull_back)


def _on_device(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  value: Float[Array, "B Lk H K"],
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  dropout: AttentionDropout | None,
  *,
  relative: Sinusoids | None,
  window: int | None,
  interpret: bool,
) -> Float[Array, "B Lq H K"]:
  (rows, num_queries, heads, width), num_keys = query.shape, key.shape[1]
  wide = pl.next_power_of_2(width)
  group = max(_LANES // wide, 1)
  extra_heads, extra_queries, extra_keys = -heads % group, -num_queries % _LANES, -num_keys % _LANES
  all_queries, all_keys = num_queries + extra_queries, num_keys + extra_keys
  fits_double = all_queries % (2 * _LANES) == 0 and 2 * _LANES * all_keys <= _MOST_SCORES
  tile = 2 * _LANES if fits_double and window is None else _LANES

  def vectors(x: Array, extra: int) -> Array:
    x = jnp.pad(x, ((0, 0), (0, extra), (0, extra_heads), (0, wide - width)))
    return x.reshape(*x.shape[:2], -1)

  def mask_inputs(segments: Array, bits: Array | None, extra: int, padding: int) -> Array:
    segments = jnp.pad(segments.astype(jnp.int32), ((0, 0), (0, extra)))
    shape = (rows, (heads + extra_heads) // group, 1, segments.shape[1])
    parts = [jnp.broadcast_to(jnp.where(segments > 0, segments, padding)[:, None, None], shape)]
    if bits is not None:
      bits = jnp.pad(
        lax.bitcast_convert_type(bits, jnp.int32), ((0, 0), (0, extra_heads), (0, extra))
      )
      parts.append(bits.reshape(*shape[:2], group, -1))
    return jnp.concatenate(parts, axis=2)

  tables, shift = None, num_keys - num_queries
  if relative is not None:
    at = np.arange(all_queries) + shift
    exact = positions.rotation_tables(relative, at, np.arange(all_keys), width)
    tables = RotationTables._make(
      np.tile(np.pad(t, ((0, 0), (0, wide - width))), group) for t in exact
    )
    swap = np.kron(np.eye(group), np.pad(exact.swap, (0, wide - width)))
    tables = tables._replace(swap=swap.astype(query.dtype), keys=tables.keys.astype(query.dtype))
  rate = dropout.rate if dropout else 0.0
  out = _attend_tiles(
    _Plan(tile, wide, group, shift, width**-0.5, rate, relative, window, interpret),
    _Operands(
      vectors(query, extra_queries),
      vectors(key, extra_keys),
      vectors(value, extra_keys),
      # The two sides' padding gets different ids, so that one comparison decides who sees whom.
      mask_inputs(query_segments, dropout.query_bits if dropout else None, extra_queries, -1),
      mask_inputs(key_segments, dropout.key_bits if dropout else None, extra_keys, 0),
      tables,
    ),
  )
  return out.reshape(rows, all_queries, -1, wide)[:, :num_queries, :heads, :width]


@functools.partial(jax.jit, static_argnames="window")
def attend(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  value: Float[Array, "B Lk H K"],
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  relative: Sinusoids | None = None,
  dropout: AttentionDropout | None = None,
  *,
  window: int | None = None,
) -> Float[Array, "B Lq H K"]:
  """Without a TPU it runs in Pallas's interpreter."""
  interpret = mesh.platform() != "tpu"
  on_device = functools.partial(_on_device, relative=relative, window=window, interpret=interpret)
  run = mesh.per_device(on_device, ("BLH", "BLH", "BLH", "B", "B", "BH"), "BLH")
  return run(query, key, value, query_segments, key_segments, dropout)
