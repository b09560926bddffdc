"""What the segments of a row are: one run of sentences, or BERT's pairs. See also `linkbert`."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from plmx.config.defaults import Config
from plmx.data.layout import Spans
from plmx.data.pretraining.chunks import (
  ChunkIndex,
  Chunks,
  Documents,
  Offsets,
  fill_past,
  fill_within,
  index_chunks,
)
from plmx.data.random import RowRandom, shuffled
from plmx.errors import Error


class Segments(NamedTuple):
  spans: Spans
  labels: Int[np.ndarray, "B"]


class PairScheme(abc.ABC):
  """Draws rows from `documents`, with at most `max_tokens` tokens in a row's segments together."""

  num_segments: int
  label_names: tuple[str, ...]  # The classes of the pair head; none means no head.

  def __init__(self, documents: Documents, max_tokens: int, short_rate: float) -> None:
    self.documents, self.max_tokens, self.short_rate = documents, max_tokens, short_rate
    self.chunks = self.index()

  @classmethod
  def options_from(cls, data: Config) -> dict[str, Any]:
    """The constructor's further arguments, if a scheme has `data.*` settings of its own."""
    return {}

  @classmethod  # noqa: B027
  def check_corpora(cls, schemes: Sequence[Any]) -> None:
    """Sees the schemes of all of a run's corpora, and raises `plmx.Error` if they will not do."""

  @abc.abstractmethod
  def index(self) -> ChunkIndex:
    """One chunk for each row of an epoch. Raises `plmx.Error` if the documents will not do."""

  @abc.abstractmethod
  def draw(self, chunks: Chunks, random: RowRandom) -> Segments:
    """A row for each chunk."""


class SingleSegments(PairScheme):
  """One segment a row: as many whole sentences of one document as fit."""

  num_segments = 1
  label_names = ()

  def index(self) -> ChunkIndex:
    return index_chunks(self.documents, fill_within, max_tokens=self.max_tokens)

  def draw(self, chunks: Chunks, random: RowRandom) -> Segments:
    spans = Spans(chunks.starts[:, None], chunks.stops[:, None])
    return Segments(spans, np.zeros(len(chunks), np.int32))


def trim(spans: Spans, max_tokens: int, random: RowRandom) -> Spans:
  """Takes tokens off either end of the longer segment (B on a tie), at random, until both fit."""
  first, second = lengths = (spans.stops - spans.starts).T
  second_kept = np.minimum(second, np.maximum(max_tokens - first, max_tokens // 2))
  kept = np.stack([np.minimum(first, max_tokens - second_kept), second_kept])
  fronts = [random.heads(f"trim {n}", removed) for n, removed in enumerate(lengths - kept)]
  starts = spans.starts + np.stack(fronts, axis=1)
  return Spans(starts, starts + kept.T)


class NextSentencePairs(PairScheme):
  """BERT's pairs: segment B follows segment A, or comes from another document.

  This follows the authors' code, with two differences that make a row independent of all others:
  sentences that a random B displaces are not handed to the next row, and a short target length is
  drawn for each row instead of each document.
  """

  num_segments = 2
  label_names: tuple[str, ...] = ("next", "random")

  def index(self) -> ChunkIndex:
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
    return index_chunks(
      self.documents, fill_past, wanted=self.max_tokens, max_tokens=self.max_tokens
    )

  def draw(self, chunks: Chunks, random: RowRandom) -> Segments:
    corpus, starts = self.documents.corpus, chunks.starts
    is_short = random.uniform("is short") < self.short_rate
    wanted = np.where(
      is_short, 2 + random.below("short length", self.max_tokens - 1), self.max_tokens
    )
    stops = fill_past(corpus, starts, chunks.stops, wanted, self.max_tokens)

    first_cut = np.searchsorted(corpus.sentence_bounds, starts, side="right")
    num_cuts = np.searchsorted(corpus.sentence_bounds, stops) - first_cut
    cuts = np.minimum(corpus.sentence_bounds[first_cut + random.below("cut", num_cuts)], stops)

    own = np.searchsorted(corpus.token_bounds, starts, side="right") - 1
    labels, others = self.choose_partners(own, Chunks(starts, cuts), num_cuts > 0, random)
    wanted_in_b = np.maximum(wanted - (cuts - starts), 1)
    other_starts, other_stops = self._run_from(others, wanted_in_b, random)
    other_stops = self.limit_partners(Chunks(other_starts, other_stops), stops - cuts)
    follows = labels == 0
    spans = Spans(
      np.stack([starts, np.where(follows, cuts, other_starts)], axis=1),
      np.stack([cuts, np.where(follows, stops, other_stops)], axis=1),
    )
    return Segments(trim(spans, self.max_tokens, random), labels.astype(np.int32))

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
    return starts, fill_past(corpus, starts, corpus.sentence_bounds[last], wanted, self.max_tokens)


_SAMPLED_ROWS, _ROWS_AT_ONCE = 4096, 256
_MOST_OF_A_CLASS, _LEAST_OF_A_CLASS = 0.8, 0.01
_ADVICE = (
  "B can follow A only where a row holds two sentences of one document, and can be linked only "
  "where A's document has links. Put a blank line only between documents, raise data.seq_len if "
  "sentences fill a row, or set data.pairs=none. data.check_pairs=False trains on them as they are."
)


def label_shares(scheme: PairScheme) -> Float[np.ndarray, "C"]:
  """In a sample of rows, which is the same whatever the run's seed."""

  def draw(counters: Int[np.ndarray, "B"]) -> Segments:
    chunks = scheme.chunks[shuffled(0, counters, len(scheme.chunks))]
    return scheme.draw(chunks, RowRandom.of(0, counters))

  def sample() -> Iterator[Int[np.ndarray, "B"]]:
    return (draw(run).labels for run in np.arange(_SAMPLED_ROWS).reshape(-1, _ROWS_AT_ONCE))

  # It is stored, since each row takes dozens of reads from a disk. A scheme may have any code and
  # options, so the first rows that it draws stand for those.
  spans, first_labels = draw(np.arange(_ROWS_AT_ONCE))
  inputs = [*scheme.chunks.arrays, *spans, first_labels]
  labels = scheme.documents.corpus.index.array("pair_labels", inputs, sample)
  return np.bincount(labels, minlength=len(scheme.label_names)) / _SAMPLED_ROWS


def check_balance(train: Sequence[PairScheme], scored: Sequence[PairScheme]) -> None:
  """Refuses labels that a model could guess without reading the pairs.

  No class may fill a corpus, and each must be learned from at least one training corpus.
  """
  names, schemes = train[0].label_names, (*train, *scored)
  if len(names) < 2:
    return
  shares = np.stack([label_shares(scheme) for scheme in schemes])
  for scheme, own in zip(schemes, shares, strict=True):
    if own.max() > _MOST_OF_A_CLASS:
      raise Error(
        f"{own.max():.0%} of the pairs of {scheme.documents.corpus.name} are "
        f"`{names[own.argmax()]}`, so their label can be guessed. {_ADVICE}"
      )
  best = shares[: len(train)].max(0)
  if best.min() < _LEAST_OF_A_CLASS:
    corpora = ", ".join(scheme.documents.corpus.name for scheme in train)
    raise Error(
      f"Only {best.min():.1%} of the pairs of {corpora} are `{names[best.argmin()]}`, which is too "
      f"few to learn from. {_ADVICE}"
    )
