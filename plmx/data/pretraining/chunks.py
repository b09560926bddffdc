"""Cuts documents into the runs of sentences that rows are made from."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Int

from plmx.data import ragged
from plmx.data.column import batches
from plmx.data.corpus import Corpus
from plmx.data.corpus_index import Parts

Offsets = Int[np.ndarray, "B"]  # Places in a corpus's tokens.


@dataclasses.dataclass(frozen=True)
class Documents:
  """The part of a corpus that a sampler may read: its training documents, or the held-out ones."""

  corpus: Corpus
  numbers: Int[np.ndarray, "N"]  # Ascending.
  is_held_out: bool = False

  def __len__(self) -> int:
    return len(self.numbers)

  def runs(self) -> Iterator[Int[np.ndarray, "M"]]:
    """Their numbers, as many at a time as fit in memory."""
    return (self.numbers[run] for run in batches(len(self)))

  def hold(self, places: Int[np.ndarray, "*N"]) -> Bool[np.ndarray, "*N"]:
    """Whether each of these places in the corpus's tokens is in one of the documents."""
    return np.isin(np.searchsorted(self.corpus.token_bounds, places, "right") - 1, self.numbers)


@dataclasses.dataclass(frozen=True)
class Chunks:
  """Ranges of tokens, each inside one document."""

  starts: Offsets
  stops: Offsets

  def __len__(self) -> int:
    return len(self.starts)

  def __getitem__(self, which: Int[np.ndarray, "B"]) -> "Chunks":
    return Chunks(self.starts[which], self.stops[which])


@dataclasses.dataclass(frozen=True)
class ChunkIndex:
  """The chunks of an epoch. They are stored in pieces, and not in the order that numbers them."""

  starts: Offsets
  stops: Offsets
  firsts: Int[np.ndarray, "pieces"]  # The number of each piece's first chunk; ascending.
  places: Int[np.ndarray, "pieces"]  # Where that chunk is stored.

  @classmethod
  def in_order(cls, starts: Offsets, stops: Offsets) -> "ChunkIndex":
    return cls(starts, stops, np.zeros(1, np.int64), np.zeros(1, np.int64))

  @property
  def arrays(self) -> list[np.ndarray]:
    """What identifies it among the inputs of a stored array."""
    return [self.starts, self.stops, self.firsts, self.places]

  def __len__(self) -> int:
    return len(self.starts)

  def __getitem__(self, which: Int[np.ndarray, "B"]) -> Chunks:
    pieces = np.searchsorted(self.firsts, which, side="right") - 1
    places = self.places[pieces] + which - self.firsts[pieces]
    return Chunks(self.starts[places], self.stops[places])

  def runs(self) -> Iterator[Chunks]:
    """All of them, in order, as many at a time as fit in memory."""
    return (self[run] for run in batches(len(self)))


def fill_past(
  corpus: Corpus, starts: Offsets, limits: Offsets, wanted: Offsets | int, max_tokens: int
) -> Offsets:
  """Where to stop after gathering sentences until they hold `wanted` tokens or reach `limits`.

  A sentence over `max_tokens` is cut at the goal: trimming would hide most of it in every epoch.
  """
  bounds, goals = corpus.sentence_bounds, np.minimum(starts + wanted, limits)
  after = np.searchsorted(bounds, goals)
  return np.where(
    bounds[after] - bounds[after - 1] > max_tokens, goals, np.minimum(bounds[after], limits)
  )


def fill_within(
  corpus: Corpus, starts: Offsets, limits: Offsets, max_tokens: Offsets | int
) -> Offsets:
  """Where the last sentence that fits in `max_tokens` ends; inside the first if none fits."""
  bounds, goals = corpus.sentence_bounds, np.minimum(starts + max_tokens, limits)
  before = bounds[np.searchsorted(bounds, goals, side="right") - 1]
  return np.where(before > starts, before, goals)


def index_chunks(documents: Documents, fill: Callable[..., Offsets], **sizes: int) -> ChunkIndex:
  """Covers every document once. `fill(corpus, starts, limits, **sizes)` says where a chunk stops.

  Every document's first chunk is numbered first, then every second chunk, and so on.
  """
  corpus = documents.corpus

  def build() -> Parts:
    pieces = []
    for numbers in documents.runs():
      starts, limits, depth = corpus.token_bounds[numbers], corpus.token_bounds[numbers + 1], 0
      while len(starts):  # Takes the next chunk of every unfinished document at once.
        stops = fill(corpus, starts, limits, **sizes)
        yield {"starts": starts, "stops": stops}
        pieces.append((depth, len(starts)))
        starts, limits, depth = stops[stops < limits], limits[stops < limits], depth + 1
    depths, counts = np.array(pieces).T
    order = np.argsort(depths, kind="stable")
    yield {"firsts": ragged.starts_of(counts[order]), "places": ragged.starts_of(counts)[order]}

  inputs = [documents.numbers, fill.__module__, fill.__qualname__, sizes]
  return ChunkIndex(**corpus.index.arrays("chunks", inputs, build))
