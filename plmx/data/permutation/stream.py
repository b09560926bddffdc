"""Documents as one stream of tokens, and the pieces of it that the rows of a batch read."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from plmx.data.chunks import Documents

Places = Int[np.ndarray, "B N"]


class Stream:
  """The documents end to end, each followed by an end mark. Nothing is copied."""

  def __init__(self, documents: Documents) -> None:
    self.corpus, bounds = documents.corpus, documents.corpus.token_bounds
    self._firsts, self._stops = bounds[documents.numbers], bounds[documents.numbers + 1]
    self._bounds = np.concatenate([[0], np.cumsum(self._stops - self._firsts + 1)])

  def __len__(self) -> int:
    return int(self._bounds[-1])

  def sources(self, places: Places) -> Places:
    """Each token's place in the corpus, or -1 for an end mark."""
    documents = np.searchsorted(self._bounds, places, side="right") - 1
    sources = self._firsts[documents] + places - self._bounds[documents]
    return np.where(sources < self._stops[documents], sources, -1)

  def around(self, places: Places) -> tuple[Places, Places]:
    """How many tokens of its sentence come before and after each. An end mark stands alone."""
    sources, bounds = self.sources(places), self.corpus.sentence_bounds
    after, is_text = np.searchsorted(bounds, sources, side="right"), sources >= 0
    return (sources - bounds[after - 1]) * is_text, (bounds[after] - sources - 1) * is_text


@dataclasses.dataclass(frozen=True)
class Pieces:
  """For each row, a range of a stream that it reads round and round. Offsets count along it."""

  stream: Stream
  starts: Int[np.ndarray, "B 1"]
  lengths: Int[np.ndarray, "B 1"]
  is_reversed: Bool[np.ndarray, "B 1"]

  @classmethod
  def cut(
    cls,
    stream: Stream,
    count: int,
    numbers: Int[np.ndarray, "B"],
    is_reversed: Bool[np.ndarray, "B"],
  ) -> "Pieces":
    """These `numbers` of the `count` pieces that together are the whole stream."""
    starts, stops = ((numbers[:, None] + n) * len(stream) // count for n in (0, 1))
    return cls(stream, starts, stops - starts, is_reversed[:, None])

  def _places(self, offsets: Places) -> Places:
    return self.starts + np.where(self.is_reversed, -1 - offsets, offsets) % self.lengths

  def sources(self, offsets: Places) -> Places:
    return self.stream.sources(self._places(offsets))

  def around(self, offsets: Places) -> tuple[Places, Places]:
    """`Stream.around`, in each row's own direction."""
    before, after = self.stream.around(self._places(offsets))
    return np.where(self.is_reversed, after, before), np.where(self.is_reversed, before, after)
