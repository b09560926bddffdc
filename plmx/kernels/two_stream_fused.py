"""XLNet's fused GPU attention: pads to whole tiles, shards, and launches `two_stream_tiles.py`.

The query stream's few rows lie at any positions, so they keep the XLA form.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from plmx.kernels import mesh, triton, two_stream_tiles
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.triton import WHOLE, View, like
from plmx.kernels.two_stream import Marks, Relative, biased_queries, xla_stream
from plmx.kernels.two_stream_tiles import Plan, Pull, Queries, Side

_TILE = 64


def _blocked(view: View, tree: Any) -> Any:
  kinds = {4: view.vectors, 3: view.numbers, 2: view.marks}
  return jax.tree.map(lambda x: kinds[x.ndim](x), tree)


def _launch(
  body: Callable, plan: Plan, tiled: Array, inputs: list, outputs: list, **more: Any
) -> Any:
  """The last of its outputs is each program's scratch space, and is dropped."""
  rows, length, heads, _ = tiled.shape
  scratch = View(plan.tile).vectors(
    jax.ShapeDtypeStruct((rows, length, heads, plan.tile), "float32")
  )
  results = triton.launch(
    functools.partial(body, plan),
    inputs,
    [*outputs, scratch],
    name=f"two_stream_{body.__name__}",
    grid=(length // plan.tile, heads, rows),
    num_warps=4,
    num_stages=1,  # A pipelined loop could read the scratch space before it is written.
    interpret=plan.interpret,
    **more,
  )
  return results[: len(outputs)] + results[len(outputs) + 1 :]


def _forward(plan: Plan, query: Queries, queries: Side, *by_key: Any) -> tuple[Array, tuple]:
  own = View(plan.tile)
  out, log_total = _launch(
    two_stream_tiles.forward,
    plan,
    query.by_content,
    [*_blocked(own, (query, queries)), *_blocked(WHOLE, by_key)],
    _blocked(own, [like(query.by_content), jax.ShapeDtypeStruct(query.by_type.shape, "float32")]),
  )
  return out, (query, queries, by_key, out, log_total)


def _backward(plan: Plan, saved: tuple, d_out: Array) -> tuple:
  query, queries, (key, value, keys, table), out, log_total = saved
  baseline = (d_out.astype(jnp.float32) * out).sum(-1).transpose(0, 2, 1)
  own, by_query = View(plan.tile), (query, queries, Pull(d_out, log_total, baseline))
  d_query, d_table = _launch(
    two_stream_tiles.query_gradient,
    plan,
    query.by_content,
    [*_blocked(own, by_query), *_blocked(WHOLE, (key, value, keys, table))],
    [_blocked(own, jax.tree.map(like, query))],
    sums=[WHOLE.vectors(like(table))],
  )
  d_key, d_value = _launch(
    two_stream_tiles.key_gradient,
    plan,
    key,
    [*_blocked(WHOLE, by_query), *_blocked(own, (key, value, keys)), WHOLE.vectors(table)],
    _blocked(own, [like(key), like(value)]),
  )
  return d_query, None, d_key, d_value, None, d_table.astype(table.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(plan: Plan, *operands: Any) -> Array:
  return _forward(plan, *operands)[0]


_attend_tiles.defvjp(_forward, _backward)


def _attend_shard(
  vectors: tuple[Array, ...], by_type: Array, marks: Marks, dropout: Any, *, interpret: bool
) -> Array:
  by_content, by_distance, key, value, table = vectors
  (_, length, _, width), num_keys = by_content.shape, key.shape[1]
  extra_queries, extra_keys = -length % _TILE, -num_keys % _TILE

  def wide(x: Array, extra: int, before: int = 0) -> Array:
    extra_width = max(pl.next_power_of_2(width), 16) - width
    return jnp.pad(x, ((0, 0), (before, extra), (0, 0), (0, extra_width)))

  def longer(tree: Any, extra: int) -> Any:
    return jax.tree.map(lambda x: jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]), tree)

  segments, types, times = (x.astype(jnp.int32) for x in marks)
  own = [x[:, -length:] for x in (segments, types, times)]
  queries = longer(Side._make([*own, dropout and dropout.query_bits]), extra_queries)
  rate = dropout.rate if dropout else 0.0
  out = _attend_tiles(
    Plan(_TILE, pl.cdiv(length, _TILE), pl.cdiv(num_keys, _TILE), rate, interpret),
    Queries(
      wide(by_content, extra_queries),
      wide(by_distance, extra_queries),
      longer(by_type, extra_queries),
    ),
    queries._replace(segments=jnp.maximum(queries.segments, 1)),  # Padding reads the first segment.
    wide(key, extra_keys),
    wide(value, extra_keys),
    longer(Side(segments, types, times, dropout and dropout.key_bits), extra_keys),
    wide(table, extra_keys, before=extra_queries),
  )
  return out[:, :length, :, :width]


@functools.partial(jax.jit, static_argnames="interpret")
def fused_two_stream(
  query: Float[Array, "B L+P H K"],
  key: Float[Array, "B M+L H K"],
  value: Float[Array, "B M+L H K"],
  targets: Int[Array, "B P"],
  marks: Marks,
  relative: Relative,
  dropout: AttentionDropout | None = None,
  *,
  interpret: bool | None = None,
) -> Float[Array, "B L+P H K"]:
  """Never writes an [L, L] array. Without a GPU it runs in Pallas's interpreter."""
  length = query.shape[1] - targets.shape[1]
  interpret = mesh.platform() != "gpu" if interpret is None else interpret
  attend: Callable = functools.partial(_attend_shard, interpret=interpret)
  if mesh.is_sharded():  # The compiler cannot partition a Pallas kernel by itself.
    vectors, by_head = (
      PartitionSpec(mesh.ROWS, None, mesh.TENSOR),
      PartitionSpec(mesh.ROWS, mesh.TENSOR),
    )
    specs = (vectors, by_head, PartitionSpec(mesh.ROWS), by_head)
    attend = jax.shard_map(attend, in_specs=specs, out_specs=vectors, check_vma=False)
  by_content, by_distance, by_type = biased_queries(query[:, :length], relative)
  table = jnp.broadcast_to(relative.distances, (len(query), *relative.distances.shape[1:]))
  own_dropout = dropout and dropout.of_queries(slice(length))
  content = attend((by_content, by_distance, key, value, table), by_type, marks, own_dropout)
  if not targets.shape[1]:
    return content
  own_dropout = dropout and dropout.of_queries(slice(length, None))
  predicting = xla_stream(query[:, length:], key, value, targets, marks, relative, own_dropout)
  return jnp.concatenate([content, predicting], axis=1)
