"""Runs rows of any lengths in a few shapes, and hands the results back in the rows' order."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import rich.progress

from plmx import log
from plmx.interop.signature import ModelInputs

_Item = TypeVar("_Item")
_TEXTS_AT_ONCE = 16384  # Enough to fill most batches of every length.
_CHARACTERS_AT_ONCE = 2**21
_SHORTEST = 16
_MANY_ROWS = 500  # Enough to deserve a progress bar, and every device.
_ROWS_FOR_HALF_STEPS = 4000
_FEW_ROWS_SHARE = 8  # A bucket with few rows gets a batch this many times smaller.


class Row(NamedTuple):
  """One sequence, special tokens included, without padding."""

  ids: Sequence[int]
  type_ids: Sequence[int]
  mask: Sequence[int] | None = None  # For a row that has padding of its own.


def bucket_length(length: int, longest: int | None, num_rows: int = 1) -> int:
  """The next power of two, or the most that the model takes. Many rows repay a step between two."""
  bucket = max(_SHORTEST, 1 << (length - 1).bit_length())
  if num_rows >= _ROWS_FOR_HALF_STEPS and length <= bucket * 3 // 4:
    bucket = bucket * 3 // 4
  return min(bucket, longest or bucket)


def batch_size(length: int, num_rows: int) -> int:
  tokens = 2048 if jax.default_backend() == "cpu" else 32768
  full = max(tokens // length, 1)
  small = max(full // _FEW_ROWS_SHARE, 1)
  return small if num_rows < full else full


def blocks(items: Iterable[_Item], size: Callable[[_Item], int]) -> Iterator[list[_Item]]:
  """Of texts, by their `size` in characters or tokens, so that long ones take no more memory."""
  block, total = list[_Item](), 0
  for item in items:
    block.append(item)
    total += size(item)
    if len(block) == _TEXTS_AT_ONCE or total >= _CHARACTERS_AT_ONCE:
      yield block
      block, total = [], 0
  if block:
    yield block


def padded(rows: Sequence[Row], shape: tuple[int, int], pad_id: int) -> ModelInputs:
  ids = np.full(shape, pad_id, np.int32)
  mask, type_ids = np.zeros((2, *shape), np.int32)
  for n, row in enumerate(rows):
    end = len(row.ids)
    ids[n, :end], type_ids[n, :end] = row.ids, row.type_ids
    mask[n, :end] = 1 if row.mask is None else row.mask
  arrays: Any = ids, mask, type_ids
  return ModelInputs(*arrays)


def devices_for(num_rows: int) -> list[Any]:
  """Many rows are shared among all local devices. A few stay where the weights are."""
  return jax.local_devices() if num_rows >= _MANY_ROWS else [None]


def run_batches(
  function: Callable[[Any, Any], Any],
  params: Any,
  batches: Iterable[tuple[np.ndarray, Any]],
  total: int,
) -> Iterator[tuple[np.ndarray, Any]]:
  """For each batch's numbers and inputs: those numbers, and `function(params, inputs)` in NumPy.

  The numbers say which of the `total` sequences a batch holds, and are -1 where it has none.
  """
  devices, by_row = devices_for(total), None
  if len(devices) > 1:
    mesh = jax.sharding.Mesh(devices, "rows")
    whole, by_row = (jax.sharding.NamedSharding(mesh, jax.P(*axes)) for axes in ((), ("rows",)))
    params = jax.device_put(params, whole)
  started = ((numbers, function(params, jax.device_put(x, by_row))) for numbers, x in batches)
  bar = log.progress_bar(rich.progress.BarColumn(), rich.progress.MofNCompleteColumn())
  line = bar.add_task("", total=total)
  with contextlib.nullcontext() if bar.disable or total < _MANY_ROWS else bar:
    # The next batch starts before this one is waited for, so the devices are never idle.
    end = np.zeros(0, int), None
    for (numbers, outputs), _ in itertools.pairwise(itertools.chain(started, [end])):
      yield numbers, jax.device_get(outputs)
      bar.advance(line, int(np.sum(numbers >= 0)))


def run_in_buckets(
  function: Callable[[Any, ModelInputs], Any],
  params: Any,
  rows: Sequence[Row],
  pad_id: int,
  longest: int | None,
) -> list[Any]:
  """Each row's part of `function(params, inputs)`. An axis of tokens keeps its bucket's padding."""
  num_devices, buckets = len(devices_for(len(rows))), collections.defaultdict(list)
  for number, row in enumerate(rows):
    buckets[bucket_length(len(row.ids), longest, len(rows))].append(number)

  def batches() -> Iterator[tuple[np.ndarray, ModelInputs]]:
    for length, numbers in buckets.items():
      size = batch_size(length, len(numbers) // num_devices) * num_devices
      for start in range(0, len(numbers), size):
        chosen = numbers[start : start + size]
        yield np.array(chosen), padded([rows[n] for n in chosen], (size, length), pad_id)

  results: list[Any] = [None] * len(rows)
  for chosen, outputs in run_batches(function, params, batches(), len(rows)):
    leaves, structure = jax.tree.flatten(outputs)
    for n, number in enumerate(chosen):
      results[number] = jax.tree.unflatten(structure, [leaf[n] for leaf in leaves])
  return results
