"""Moves short sequences into shared rows before the layers, and back after them.

Each keeps its positions and its dropout keys, and gets a segment of its own. So nothing outside the
encoder can tell, except that the states of padding are 0.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from plmx.kernels import mesh


class Packing:
  """Tokens move only within their device's rows, which is the first axis of the indices."""

  def __init__(self, places: Int[Array, "B R"], segment_ids: Int[Array, "B L"]) -> None:
    (count, self._length), is_real = segment_ids.shape, segment_ids > 0
    self._shards, room = mesh.row_shards(), places.shape[1] * self._length
    starts = places.argmax(1) * self._length + places.max(1) - 1
    to = jnp.where(is_real, starts[:, None] + is_real.cumsum(1) - 1, room)
    self._to = to.reshape(self._shards, -1)
    own = jnp.arange(self._to.shape[1])
    self._from = jax.vmap(lambda to: jnp.full(room, len(own)).at[to].set(own, mode="drop"))(
      self._to
    )
    numbers = jnp.broadcast_to(jnp.arange(1, count + 1)[:, None], segment_ids.shape)
    self.segment_ids = self.pack(numbers)

  def _move(self, x: Array, sources: Array) -> Array:
    flat = x.reshape(self._shards, -1, *x.shape[2:])
    moved = jax.vmap(lambda x, at: x.at[at].get(mode="fill", fill_value=0))(flat, sources)
    return mesh.shard_by_row(moved.reshape(-1, self._length, *x.shape[2:]))

  def pack(self, x: Shaped[Array, "B L"]) -> Shaped[Array, "R L"]:
    return self._move(x, self._from)

  def unpack(self, states: Float[Array, "R L D"]) -> Float[Array, "B L D"]:
    return self._move(states, self._to)
