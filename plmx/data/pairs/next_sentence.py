"""BERT's pairs: segment B follows segment A, or comes from another document.

This follows the authors' code, with two differences that make a row independent of all others:
sentences that a random B displaces are not handed to the next row, and a short target length is
drawn for each row instead of each document.
"""

import functools

import numpy as np
from jaxtyping import Bool, Int

from plmx.data.chunks import Chunks, Offsets, fill_past, index_chunks
from plmx.data.layout import Spans
from plmx.data.pairs import PairScheme, Segments
from plmx.data.random import RowRandom
from plmx.errors import Error


def trim(spans: Spans, room: int, random: RowRandom) -> Spans:
  """Takes tokens off either end of the longer segment (B on a tie), at random, until both fit."""
  first, second = lengths = (spans.stops - spans.starts).T
  second_kept = np.minimum(second, np.maximum(room - first, room // 2))
  kept = np.stack([np.minimum(first, room - second_kept), second_kept])
  fronts = [random.heads(f"trim {n}", removed) for n, removed in enumerate(lengths - kept)]
  starts = spans.starts + np.stack(fronts, axis=1)
  return Spans(starts, starts + kept.T)


class Pairs(PairScheme):
  num_segments = 2
  label_names: tuple[str, ...] = ("next", "random")

  def index(self) -> Chunks:
    corpus, numbers = self.documents.corpus, self.documents.numbers
    if len(numbers) < 2:
      raise Error(
        f"{corpus.name} has too few documents for sentence pairs: {len(numbers)} of its "
        f"{corpus.num_documents}, where training and evaluation need 2 each. Split the text into "
        "documents, or set data.pairs=none."
      )
    if corpus.num_documents == len(corpus.sentence_bounds) - 1:
      raise Error(
        f"Every document of {corpus.name} is a single sentence, so no sentence has a next one. Put "
        "a blank line only between documents, or set data.pairs=none."
      )
    fill = functools.partial(fill_past, corpus, wanted=self.room, room=self.room)
    return index_chunks(self.documents, fill)

  def draw(self, chunks: Chunks, random: RowRandom) -> Segments:
    corpus, starts = self.documents.corpus, chunks.starts
    is_short = random.uniform("is short") < self.short_rate
    wanted = np.where(is_short, 2 + random.below("short length", self.room - 1), self.room)
    stops = fill_past(corpus, starts, chunks.stops, wanted, self.room)

    first_cut = np.searchsorted(corpus.sentence_bounds, starts, side="right")
    num_cuts = np.searchsorted(corpus.sentence_bounds, stops) - first_cut
    cuts = np.minimum(corpus.sentence_bounds[first_cut + random.below("cut", num_cuts)], stops)

    own = np.searchsorted(corpus.token_bounds, starts, side="right") - 1
    labels, others = self.choose_partners(own, Chunks(starts, cuts), num_cuts > 0, random)
    other_starts, other_stops = self._run_from(
      others, np.maximum(wanted - (cuts - starts), 1), random
    )
    other_stops = self.limit_partners(Chunks(other_starts, other_stops), stops - cuts)
    follows = labels == 0
    spans = Spans(
      np.stack([starts, np.where(follows, cuts, other_starts)], axis=1),
      np.stack([cuts, np.where(follows, stops, other_stops)], axis=1),
    )
    return Segments(trim(spans, self.room, random), labels.astype(np.int32))

  def choose_partners(
    self,
    own: Int[np.ndarray, "B"],
    first: Chunks,
    can_follow: Bool[np.ndarray, "B"],
    random: RowRandom,
  ) -> tuple[Int[np.ndarray, "B"], Int[np.ndarray, "B"]]:
    """Each row's label, and the document that B comes from unless the label is 0."""
    numbers = self.documents.numbers
    place = random.below("other document", len(numbers) - 1)
    others = numbers[place + (place >= np.searchsorted(numbers, own))]
    return np.where(can_follow & (random.uniform("follows") < 0.5), 0, 1), others

  def limit_partners(self, others: Chunks, continuations: Offsets) -> Offsets:
    """Where a B from another document stops, given how long the real continuation is."""
    return others.stops

  def _run_from(
    self, documents: Int[np.ndarray, "B"], wanted: Int[np.ndarray, "B"], random: RowRandom
  ) -> tuple[Offsets, Offsets]:
    """Sentences of each document, from a random one on."""
    corpus = self.documents.corpus
    first, last = corpus.document_bounds[documents], corpus.document_bounds[documents + 1]
    starts = corpus.sentence_bounds[first + random.below("other sentence", last - first)]
    return starts, fill_past(corpus, starts, corpus.sentence_bounds[last], wanted, self.room)
