"""What the segments of a row are. Each module is one value of `data.pairs`, and defines `Pairs`."""

import abc
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from plmx.data.chunks import Chunks, Documents
from plmx.data.layout import Spans
from plmx.data.random import RowRandom


class Segments(NamedTuple):
  spans: Spans
  labels: Int[np.ndarray, "B"]


class PairScheme(abc.ABC):
  """Draws rows from `documents`, with at most `room` tokens in a row's segments together."""

  num_segments: int
  label_names: tuple[str, ...]  # The classes of the pair head; none means no head.

  def __init__(self, documents: Documents, room: int, short_rate: float) -> None:
    self.documents, self.room, self.short_rate = documents, room, short_rate
    self.chunks = self.index()

  @abc.abstractmethod
  def index(self) -> Chunks:
    """One chunk for each row of an epoch. Raises `plmx.Error` if the documents will not do."""

  @abc.abstractmethod
  def draw(self, chunks: Chunks, random: RowRandom) -> Segments:
    """A row for each chunk."""
