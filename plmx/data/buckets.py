"""Batches of rows of like length, padded to one of a few lengths so that few shapes compile."""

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


class Planned(NamedTuple):
  rows: Int[np.ndarray, "B"]
  is_real: Bool[np.ndarray, "B"]  # An epoch's one short batch is filled with copies.
  length: int


class Epochs:
  """Every row once an epoch, shuffled within its bucket, and the batches shuffled among them."""

  def __init__(self, padded: Int[np.ndarray, "N"], batch_size: int, seed: int) -> None:
    self._padded, self._batch_size, self._seed = padded, batch_size, seed
    self.steps = math.ceil(len(padded) / batch_size)
    self._orders = functools.lru_cache(2)(self._shuffle)

  def _shuffle(self, epoch: int) -> tuple[Int[np.ndarray, "N"], Int[np.ndarray, "steps"]]:
    def noise(name: str, count: int) -> np.ndarray:
      return RowRandom.of(self._seed, epoch, np.arange(count)).bits(name)

    rows = np.lexsort((noise("rows", len(self._padded)), -self._padded))
    return rows, np.argsort(noise("batches", self.steps))

  @property
  def longest_step(self) -> int:
    return int(np.argmin(self._orders(0)[1]))

  def batch(self, step: int) -> Planned:
    rows, batches = self._orders(step // self.steps)
    places = batches[step % self.steps] * self._batch_size + np.arange(self._batch_size)
    chosen = rows[np.minimum(places, len(rows) - 1)]
    return Planned(chosen, places < len(rows), int(self._padded[chosen[0]]))
