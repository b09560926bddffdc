"""One segment a row: as many whole sentences of one document as fit."""

import functools

import numpy as np

from plmx.data.chunks import Chunks, fill_within, index_chunks
from plmx.data.layout import Spans
from plmx.data.pairs import PairScheme, Segments
from plmx.data.random import RowRandom


class Pairs(PairScheme):
  num_segments = 1
  label_names = ()

  def index(self) -> Chunks:
    fill = functools.partial(fill_within, self.documents.corpus, room=self.room)
    return index_chunks(self.documents, fill)

  def draw(self, chunks: Chunks, random: RowRandom) -> Segments:
    spans = Spans(chunks.starts[:, None], chunks.stops[:, None])
    return Segments(spans, np.zeros(len(chunks), np.int32))
