"""The batches of an epoch, padded to one of a few lengths so that few shapes compile."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from plmx.data.random import RowRandom

_MULTIPLE = 8
_LEAST_SAVING = 0.03  # Of all tokens. A bucket that saves less is not worth compiling.


def choose_lengths(lengths: Int[np.ndarray, "N"], most: int, limit: int) -> list[int]:
  """Up to `most` lengths, in order, that leave the least padding. None is over `limit`."""
  rounded = np.minimum(-(-lengths // _MULTIPLE) * _MULTIPLE, limit)
  sizes, counts = np.unique(rounded, return_counts=True)
  fitting = np.cumsum(counts)
  # For each size: the fewest tokens for the rows that fit it, and the lengths that give them.
  best = [(int(size * count), [int(size)]) for size, count in zip(sizes, fitting, strict=True)]
  for _ in range(most - 1):
    more = [
      min(
        [best[n]]
        + [
          (tokens + int(size * (fitting[n] - fitting[m])), [*chosen, int(size)])
          for m, (tokens, chosen) in enumerate(best[:n])
        ]
      )
      for n, size in enumerate(sizes)
    ]
    if more[-1][0] > (1 - _LEAST_SAVING) * best[-1][0]:
      break
    best = more
  return best[-1][1]


def padded_lengths(lengths: Int[np.ndarray, "N"], buckets: Sequence[int]) -> Int[np.ndarray, "N"]:
  return np.asarray(buckets)[np.searchsorted(buckets, lengths)]


def longest_in_random_batches(lengths: Int[np.ndarray, "N"], size: int) -> Int[np.ndarray, "steps"]:
  """Of one draw that no seed changes, so that the runs of a sweep compile the same shapes."""
  shuffled = lengths[np.argsort(RowRandom.of(0, 0, np.arange(len(lengths))).bits("rows"))]
  return np.maximum.reduceat(shuffled, np.arange(0, len(lengths), size))


class Planned(NamedTuple):
  rows: Int[np.ndarray, "B"]
  is_real: Bool[np.ndarray, "B"]  # An epoch's one short batch is filled with copies.
  length: int


class Epochs:
  """Every row once an epoch, shuffled. With `by_length`, a batch's rows come from one bucket."""

  def __init__(
    self, padded: Int[np.ndarray, "N"], batch_size: int, seed: int, by_length: bool = True
  ) -> None:
    self._padded, self._batch_size, self._seed = padded, batch_size, seed
    self._groups = -padded if by_length else np.zeros_like(padded)
    self.steps = math.ceil(len(padded) / batch_size)
    self._orders = functools.lru_cache(2)(self._shuffle)

  def _shuffle(self, epoch: int) -> tuple[Int[np.ndarray, "N"], Int[np.ndarray, "steps"]]:
    def noise(name: str, count: int) -> np.ndarray:
      return RowRandom.of(self._seed, epoch, np.arange(count)).bits(name)

    rows = np.lexsort((noise("rows", len(self._padded)), self._groups))
    return rows, np.argsort(noise("batches", self.steps))

  @property
  def longest_step(self) -> int:
    rows, batches = self._orders(0)
    return int(np.argmax(batches == self._padded[rows].argmax() // self._batch_size))

  def batch(self, step: int) -> Planned:
    rows, batches = self._orders(step // self.steps)
    places = batches[step % self.steps] * self._batch_size + np.arange(self._batch_size)
    chosen = rows[np.minimum(places, len(rows) - 1)]
    return Planned(chosen, places < len(rows), int(self._padded[chosen].max()))
