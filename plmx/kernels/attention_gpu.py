"""Fused GPU attention: pads to whole tiles, and launches `attention_tiles.py`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array

from plmx.kernels import attention_tiles, positions, triton
from plmx.kernels.attention_tiles import Plan, Projections, Tokens
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import RotationTables, Sinusoids
from plmx.kernels.triton import Blocked, like

_TILE = 64
_WARPS_AND_STAGES = {"forward": (4, 2), "query_gradient": (4, 2), "key_gradient": (4, 2)}


class _View:
  """Blocks along the length: the program's own tile, or with `tile` None, the whole length."""

  def __init__(self, tile: int | None) -> None:
    self._tile = tile

  def _blocked(self, array: Any, axes: str) -> Blocked | None:
    if array is None:
      return None
    own = {"b": None, "h": None, "l": self._tile} if self._tile else {"b": None, "h": None}
    shape = [own.get(axis, size) for axis, size in zip(axes, array.shape, strict=True)]

    def index(tile: Array, head: Array, row: Array) -> tuple:
      return tuple({"b": row, "h": head, "l": tile}[a] if a in own else 0 for a in axes)

    return Blocked(array, pl.BlockSpec(shape, index))

  def vectors(self, array: Any) -> Blocked | None:
    return self._blocked(array, "blhk")

  def numbers(self, array: Any) -> Blocked | None:
    return self._blocked(array, "bhl")

  def table(self, array: Any) -> Blocked | None:
    return self._blocked(array, "lk")

  def tokens(self, tokens: Tokens) -> Tokens:
    return Tokens(self._blocked(tokens.segments, "bl"), self.numbers(tokens.dropout_bits))

  def projections(self, both: Sequence[Projections]) -> list[Projections]:
    return [Projections(self.vectors(p.rotated), [self.numbers(e) for e in p.edges]) for p in both]


_WHOLE = _View(None)


def _query_tables(plan: Plan, tables: RotationTables | None) -> Any:
  if tables is None:
    return None
  own = _View(plan.tile)
  views = (own, own, _WHOLE, _WHOLE, _WHOLE)
  return RotationTables._make(view.table(t) for view, t in zip(views, tables, strict=True))


def _launch(body: Callable, plan: Plan, tiled: Array, inputs: list, outputs: list) -> Any:
  rows, length, heads, _ = tiled.shape
  num_warps, num_stages = _WARPS_AND_STAGES[body.__name__]
  return triton.launch(
    functools.partial(body, plan),
    inputs,
    outputs,
    name=f"attention_{body.__name__}",
    grid=(length // plan.tile, heads, rows),
    num_warps=num_warps,
    num_stages=num_stages,
    interpret=plan.interpret,
  )


def _forward(
  plan: Plan, query: Array, key: Array, value: Array, queries: Tokens, keys: Tokens, tables: Any
) -> tuple[Array, tuple]:
  own, (rows, length, heads, _) = _View(plan.tile), query.shape
  out, log_total = _launch(
    attention_tiles.forward,
    plan,
    query,
    [
      *(own.vectors(query), own.tokens(queries)),
      *(_WHOLE.vectors(key), _WHOLE.vectors(value), _WHOLE.tokens(keys)),
      _query_tables(plan, tables),
    ],
    [
      own.vectors(like(query)),
      own.numbers(jax.ShapeDtypeStruct((rows, heads, length), "float32")),
    ],
  )
  return out, (query, key, value, queries, keys, tables, out, log_total)


def _backward(plan: Plan, saved: tuple, d_out: Array) -> tuple:
  query, key, value, queries, keys, tables, out, log_total = saved
  own, vectors, numbers = _View(plan.tile), like(query), like(log_total)
  wanted = [] if tables is None else [Projections(vectors, [numbers, numbers])] * 2
  d_query, baseline, projections = _launch(
    attention_tiles.query_gradient,
    plan,
    query,
    [
      *(own.vectors(query), own.tokens(queries)),
      *(own.vectors(out), own.vectors(d_out), own.numbers(log_total)),
      *(_WHOLE.vectors(key), _WHOLE.vectors(value), _WHOLE.tokens(keys)),
      _query_tables(plan, tables),
    ],
    [own.vectors(vectors), own.numbers(numbers), own.projections(wanted)],
  )
  d_key, d_value = _launch(
    attention_tiles.key_gradient,
    plan,
    key,
    [
      *(own.vectors(key), own.vectors(value), own.tokens(keys)),
      None if tables is None else own.table(tables.keys),
      *(_WHOLE.vectors(query), _WHOLE.tokens(queries), _WHOLE.vectors(d_out)),
      *(_WHOLE.numbers(log_total), _WHOLE.numbers(baseline), _WHOLE.projections(projections)),
    ],
    [own.vectors(like(key)), own.vectors(like(value))],
  )
  return d_query, d_key, d_value, None, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(plan: Plan, *operands: Any) -> Array:
  return _forward(plan, *operands)[0]


_attend_tiles.defvjp(_forward, _backward)


def attend(
  query: Array,
  key: Array,
  value: Array,
  query_segments: Array,
  key_segments: Array,
  dropout: AttentionDropout | None,
  *,
  relative: Sinusoids | None,
  interpret: bool,
) -> Array:
  """For one device's rows and heads."""
  (_, num_queries, _, width), num_keys = query.shape, key.shape[1]
  # Padding goes in front, so that the last query and the last key still line up.
  extra_queries, extra_keys = -num_queries % _TILE, -num_keys % _TILE
  extra_width = max(pl.next_power_of_2(width), 16) - width
  query_tiles, key_tiles = pl.cdiv(num_queries, _TILE), pl.cdiv(num_keys, _TILE)

  def vectors(x: Array, extra: int) -> Array:
    return jnp.pad(x, ((0, 0), (extra, 0), (0, 0), (0, extra_width)))

  def tokens(segments: Array, bits: Array | None, extra: int, padding: int) -> Tokens:
    segments = jnp.pad(segments.astype(jnp.int32), ((0, 0), (extra, 0)))
    bits = None if bits is None else jnp.pad(bits, ((0, 0), (0, 0), (extra, 0)))
    return Tokens(jnp.where(segments > 0, segments, padding), bits)

  tables = None
  if relative is not None:
    at = positions.query_positions(query_tiles * _TILE, key_tiles * _TILE)
    exact = positions.rotation_tables(relative, at, np.arange(key_tiles * _TILE), width)
    wide = RotationTables._make(np.pad(table, ((0, 0), (0, extra_width))) for table in exact)
    swap = np.pad(exact.swap, (0, extra_width))
    tables = wide._replace(swap=swap.astype(query.dtype), keys=wide.keys.astype(query.dtype))
  rate = dropout.rate if dropout else 0.0
  out = _attend_tiles(
    Plan(
      _TILE, query_tiles, key_tiles, key_tiles - query_tiles, width**-0.5, rate, relative, interpret
    ),
    vectors(query, extra_queries),
    vectors(key, extra_keys),
    vectors(value, extra_keys),
    # The two sides' padding gets different ids, so that one comparison decides who sees whom.
    tokens(query_segments, dropout.query_bits if dropout else None, extra_queries, padding=-1),
    tokens(key_segments, dropout.key_bits if dropout else None, extra_keys, padding=0),
    tables,
  )
  return out[:, extra_queries:, :, :width]
