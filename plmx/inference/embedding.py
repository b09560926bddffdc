"""Embeds texts in rows that several of them share, so that little time goes to padding."""

import bisect
import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from plmx.data.task_rows import TaskRows
from plmx.inference import batching
from plmx.interop.signature import matmul_precision
from plmx.models.heads import HeadedModel
from plmx.models.layers import Tokens
from plmx.models.pooling import Pooling, pool

MOST_TEXTS_IN_A_ROW = 8
# Each length of row compiles once, so there are few. Attention costs little at either of these.
_SHORT_ROW, _LONG_ROW = 64, 256


class Packed(NamedTuple):
  """Rows with S places for texts. The text in place n is segment n + 1."""

  tokens: Tokens
  class_positions: Int[Array | np.ndarray, "B S"]


def vectors(
  module: HeadedModel, pooling: Pooling, params: Any, batch: Packed
) -> Float[Array, "B S D"]:
  with matmul_precision(module.config):
    states: Any = module.apply({"params": params}, batch.tokens, method="states")

    def of_segment(segment: Array, class_positions: Array) -> Float[Array, "B D"]:
      is_own = jnp.asarray(batch.tokens.segment_ids == segment, jnp.int32)
      return pool(pooling, states, is_own, class_positions, params)

    segments = jnp.arange(batch.class_positions.shape[1]) + 1
    return jax.vmap(of_segment, (0, 1), 1)(segments, jnp.asarray(batch.class_positions))


def plan_rows(
  lengths: Int[np.ndarray, "N"], longest: int | None, places: int
) -> dict[int, list[list[int]]]:
  """The texts of each row, by the row's length. A row takes the longest that still fits."""
  waiting = collections.defaultdict(list)
  for number, length in enumerate(lengths.tolist()):
    waiting[length].append(number)
  sizes, rows = sorted(waiting), collections.defaultdict(list)
  while sizes:
    needed = sizes[-1]
    if places > 1:
      needed = _SHORT_ROW if needed <= _SHORT_ROW else max(needed, _LONG_ROW)
    length = batching.bucket_length(needed, longest, len(lengths) if places == 1 else 1)
    row, room = list[int](), length
    while len(row) < places and (fitting := bisect.bisect_right(sizes, room)):
      size = sizes[fitting - 1]
      row.append(waiting[size].pop())
      room -= size
      if not waiting[size]:
        del sizes[fitting - 1]
    rows[length].append(row)
  return rows


def _packed(texts: TaskRows, numbers: Int[np.ndarray, "B S"], length: int) -> Packed:
  """`numbers` has the text in each place, or -1."""
  rows, places = np.nonzero(numbers >= 0)
  lengths = np.where(numbers >= 0, texts.lengths[numbers], 0)
  offsets = (lengths.cumsum(1) - lengths)[rows, places]
  alone = texts.batch(numbers[rows, places], int(lengths.max()))
  text, position = np.nonzero(alone["segment_ids"])
  to = rows[text], offsets[text] + position
  ids = np.full((len(numbers), length), texts.layout.pad_id, np.int32)
  type_ids, segment_ids, position_ids = np.zeros((3, *ids.shape), np.int32)
  ids[to], type_ids[to] = alone["ids"][text, position], alone["type_ids"][text, position]
  segment_ids[to], position_ids[to] = places[text] + 1, position
  class_positions = np.zeros(numbers.shape, np.int32)
  class_positions[rows, places] = offsets + alone["class_positions"]
  arrays: Any = ids, type_ids, segment_ids, position_ids
  return Packed(Tokens(*arrays), class_positions)


def embed_rows(
  function: Callable[[Any, Packed], Any],
  params: Any,
  texts: TaskRows,
  longest: int | None,
  places: int,
  width: int,
) -> Float[np.ndarray, "N D"]:
  """In the texts' order. `function` computes the `vectors`, for up to `places` texts in a row."""
  devices = batching.devices_for(len(texts))

  def batches() -> Iterator[tuple[np.ndarray, Packed]]:
    for length, rows in plan_rows(texts.lengths, longest, places).items():
      size = batching.batch_size(length, len(rows) // len(devices)) * len(devices)
      for start in range(0, len(rows), size):
        numbers = np.full((size, places), -1)
        for n, row in enumerate(rows[start : start + size]):
          numbers[n, : len(row)] = row
        yield numbers, _packed(texts, numbers, length)

  found = np.zeros((len(texts), width), np.float32)
  for numbers, outputs in batching.run_batches(function, params, batches(), len(texts)):
    found[numbers[numbers >= 0]] = outputs[numbers >= 0]
  return found
