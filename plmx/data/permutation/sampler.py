"""Which text each row reads at each step, in training and in evaluation."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from plmx.data.permutation.instances import Columns, Instances, Recipe
from plmx.data.permutation.stream import Pieces, Stream
from plmx.data.random import RowRandom
from plmx.errors import Error

Rows = Int[np.ndarray, "B"]


def _shares(total: int, weights: Sequence[float]) -> Int[np.ndarray, "C"]:
  """Whole numbers that add up to `total`, in proportion to the weights."""
  return np.diff(np.rint(np.cumsum([0, *weights]) / sum(weights) * total)).astype(np.int64)


def _by_corpus(
  numbers: Rows, counts: Int[np.ndarray, "C"], build: Callable[[int, Rows, Rows], Columns]
) -> Columns:
  """Calls `build(corpus, which rows, their numbers in that corpus)`, and joins the rows."""
  ends = np.cumsum(counts)
  owners = np.searchsorted(ends, numbers, side="right")
  groups = {int(c): np.flatnonzero(owners == c) for c in np.unique(owners)}
  parts = [build(c, which, numbers[which] - ends[c] + counts[c]) for c, which in groups.items()]
  order = np.argsort(np.concatenate(list(groups.values())))
  return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


class ContiguousRows:
  """Row b always reads the same piece of text, and each step goes on where its memory ends."""

  def __init__(
    self,
    streams: Sequence[Stream],
    weights: Sequence[float],
    recipe: Recipe,
    *,
    batch_size: int,
    bidirectional: bool,
    seed: int,
  ) -> None:
    if bidirectional and batch_size % 2:
      raise Error(
        f"batch_size is {batch_size}, but half of the rows read backwards. Make it even, or set "
        "data.bidirectional=False."
      )
    self._streams, self._recipe, self._seed = streams, recipe, seed
    self._instances = Instances(streams[0].corpus.tokenizer, recipe)
    self._num_pieces = batch_size // (1 + bidirectional)
    self._counts = _shares(self._num_pieces, weights)
    for stream, count in zip(streams, self._counts, strict=True):
      if not count:
        raise Error(
          f"Each row keeps to one corpus, and batch_size {batch_size} leaves none for "
          f"{stream.corpus.name}. Raise batch_size, or that corpus's weight."
        )
      if len(stream) < count * recipe.shortest_piece:
        raise Error(
          f"{stream.corpus.name} is too small for batch_size {batch_size}: its {len(stream):,} "
          f"training tokens are cut into {count} pieces, and each needs {recipe.shortest_piece}. "
          "Add text, or lower batch_size or data.seq_len."
        )
    self.rows_per_epoch = math.ceil(sum(map(len, streams)) / recipe.reuse_len)

  def rows(self, step: int, rows: Rows) -> Columns:
    is_reversed: Bool[np.ndarray, "B"] = rows >= self._num_pieces

    def build(corpus: int, which: Rows, numbers: Rows) -> Columns:
      pieces = Pieces.cut(self._streams[corpus], self._counts[corpus], numbers, is_reversed[which])
      offsets = np.full((len(which), 1), step * self._recipe.reuse_len)
      return self._instances.rows(pieces, offsets, RowRandom.of(self._seed, step, rows[which]))

    return _by_corpus(rows % self._num_pieces, self._counts, build)


class HeldOutRows:
  """Fixed rows, spread evenly over the text and read forwards.

  Each brings the parts before it, as `earlier_*`, to make its own memory from. So the score depends
  on neither the batch size nor the state of training.
  """

  def __init__(
    self, streams: Sequence[Stream], weights: Sequence[float], recipe: Recipe, most: int, seed: int
  ) -> None:
    for stream in streams:
      if len(stream) < recipe.shortest_piece:
        raise Error(
          f"The held-out part of {stream.corpus.name} has {len(stream)} tokens, but a row with its "
          f"memory needs {recipe.shortest_piece}. Raise data.eval_fraction, or lower data.seq_len."
        )
    self._streams, self._recipe, self._seed = streams, recipe, seed
    self._instances = Instances(streams[0].corpus.tokenizer, recipe)
    self.num_rows = min(sum(map(len, streams)) // recipe.seq_len, most)
    self._counts = _shares(self.num_rows, weights)

  def rows(self, rows: Rows) -> Columns:
    reuse_len, instances = self._recipe.reuse_len, self._instances

    def build(corpus: int, which: Rows, numbers: Rows) -> Columns:
      stream, zeros = self._streams[corpus], np.zeros_like(numbers)
      pieces = Pieces.cut(stream, 1, zeros, zeros > 0)
      offsets = numbers[:, None] * len(stream) // self._counts[corpus]
      columns = instances.rows(pieces, offsets, RowRandom.of(self._seed, 0, rows[which]))
      earlier = [
        instances.reused(pieces, offsets - n * reuse_len, RowRandom.of(self._seed, n, rows[which]))
        for n in range(math.ceil(self._recipe.memory_len / reuse_len), 0, -1)
      ]
      for name in earlier[0] if earlier else ():
        columns[f"earlier_{name}"] = np.stack([part[name] for part in earlier], axis=1)
      return columns

    return _by_corpus(rows, self._counts, build)
