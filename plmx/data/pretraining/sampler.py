"""Masked-LM rows, built a whole batch at a time as a pure function of (seed, row counter)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Int

from plmx import plugins
from plmx.config.defaults import Config
from plmx.data.layout import Rows
from plmx.data.pretraining.chunks import ChunkIndex, Documents
from plmx.data.pretraining.linkbert import LinkedPairs
from plmx.data.pretraining.masking import MASKING, Candidates, Masking, checked_choice
from plmx.data.pretraining.pairs import NextSentencePairs, PairScheme, SingleSegments
from plmx.data.random import RowRandom, shuffled

PAIRS = {"none": SingleSegments, "next_sentence": NextSentencePairs, "linked": LinkedPairs}
PERIOD = 100_000  # Rows after which a mixture's order repeats; its shares are exact to one of them.
_MASKED, _RANDOM = 0.8, 0.1  # Shares of the chosen tokens. The rest are predicted unchanged.


class Annotator(Protocol):
  """Something beside the tokens that rows carry, such as entities."""

  def select(self, documents: Documents, chunks: ChunkIndex) -> ChunkIndex:
    """The chunks that are worth a row."""

  def annotate(self, documents: Documents, rows: Rows) -> dict[str, np.ndarray]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplerConfig:
  """The `data.*` settings, with the schemes looked up."""

  seq_len: int
  pairs: type[PairScheme]
  masking: Masking
  mask_rate: float = 0.15  # The highest that rows are asked for.
  max_predictions: int | None = None
  short_rate: float = 0.1
  pair_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  annotator: Annotator | None = None

  @classmethod
  def of(cls, data: Config, annotator: Annotator | None = None) -> "SamplerConfig":
    pairs = plugins.load("data.pairs", data.pairs, PAIRS)
    return cls(
      seq_len=data.seq_len,
      pairs=pairs,
      masking=plugins.load("data.masking", data.masking, MASKING),
      mask_rate=max(data.mask_rate, data.first_mask_rate or 0),
      max_predictions=data.max_predictions,
      short_rate=data.short_rate,
      pair_options=pairs.options_from(data),
      annotator=annotator,
    )

  def at_rate(self, rate: float) -> "SamplerConfig":
    """A limit on the predictions belongs to its own rate."""
    if rate == self.mask_rate:
      return self
    return dataclasses.replace(self, mask_rate=rate, max_predictions=None)

  @property
  def num_predictions(self) -> int:
    return min(self.max_predictions or math.ceil(self.mask_rate * self.seq_len), self.seq_len)


class Sampler:
  """An endless stream of rows. Each epoch visits every chunk once, with new pairs and masks."""

  def __init__(
    self, documents: Documents, config: SamplerConfig, seed: int, number: int = 0
  ) -> None:
    self._number = number  # Of its corpus in a mixture.
    self._corpus, self._config, self._seed = documents.corpus, config, seed
    self._tokenizer = documents.corpus.tokenizer
    self._mask_id = self._tokenizer.special("mask")
    self.layout = self._tokenizer.layout(config.pairs.num_segments)
    max_tokens = config.seq_len - self.layout.num_special
    self.pairs = config.pairs(documents, max_tokens, config.short_rate, **config.pair_options)
    if config.annotator:
      self.pairs.chunks = config.annotator.select(documents, self.pairs.chunks)

  @property
  def rows_per_epoch(self) -> int:
    return len(self.pairs.chunks)

  def rows(
    self, counters: Int[np.ndarray, "B"], mask_rate: float | None = None
  ) -> dict[str, np.ndarray]:
    """The rows at these places in the stream."""
    random, length = RowRandom.of(self._seed, counters), self._config.seq_len
    chunks = self.pairs.chunks[shuffled(self._seed, counters, self.rows_per_epoch)]
    segments = self.pairs.draw(chunks, random)
    rows = self.layout.assemble(self._corpus.tokens, segments.spans, length)
    columns = np.arange(length, dtype=np.int32)
    chosen = self._choose(rows, random, mask_rate or self._config.mask_rate)
    corrupted = self._corrupt(rows.ids, chosen, random)
    documents = self.pairs.documents
    if documents.is_held_out:  # B may be from a training document, whose words must not be scored.
      sources = np.take_along_axis(rows.sources, corrupted["target_positions"], axis=1)
      corrupted["is_target"] &= documents.hold(sources)
    annotator = self._config.annotator
    return {
      **corrupted,
      **(annotator.annotate(documents, rows) if annotator else {}),
      "type_ids": rows.type_ids,
      "segment_ids": (columns < rows.lengths[:, None]).astype(np.int32),
      "position_ids": np.tile(columns, (len(counters), 1)),
      "class_positions": rows.class_positions,
      "pair_labels": segments.labels,
      "documents": self._documents_at(segments.spans.starts),
      "corpus": np.full(len(counters), self._number, np.int32),
      "keys": random.dropout_keys(),
    }

  def _documents_at(self, places: Int[np.ndarray, "B N"]) -> Int[np.ndarray, "B N"]:
    return (np.searchsorted(self._corpus.token_bounds, places, side="right") - 1).astype(np.int32)

  def _choose(self, rows: Rows, random: RowRandom, rate: float) -> Bool[np.ndarray, "B L"]:
    config, allowed = self._config, rows.sources >= 0
    word_starts = self._corpus.word_starts[rows.sources] | ~np.roll(allowed, 1, axis=1)
    word_starts[:, 0] = True
    budget = np.clip(np.rint(rate * rows.lengths).astype(int), 1, config.num_predictions)
    candidates = Candidates(
      rows.ids, allowed, word_starts & allowed, budget, rows.sources, self._corpus
    )
    return checked_choice(config.masking, candidates, random, config.num_predictions)

  def _corrupt(
    self, ids: Int[np.ndarray, "B L"], chosen: Bool[np.ndarray, "B L"], random: RowRandom
  ) -> dict[str, np.ndarray]:
    width, ordinary = self._config.num_predictions, self._tokenizer.ordinary_ids
    is_target = np.arange(width) < chosen.sum(1)[:, None]
    positions, targets = np.zeros((2, *is_target.shape), np.int32)
    positions[is_target], targets[is_target] = np.nonzero(chosen)[1], ids[chosen]
    corruption = random.uniform("fate", width)  # The name seeds the draw, so it cannot change.
    random_ids = ordinary[random.below("random id", len(ordinary), width)]
    shown = np.select(
      [corruption < _MASKED, corruption < _MASKED + _RANDOM], [self._mask_id, random_ids], targets
    )
    corrupted = ids.copy()
    corrupted[chosen] = shown[is_target]
    return {
      "ids": corrupted,
      "target_positions": positions,
      "targets": targets,
      "is_target": is_target,
    }


class Mixture:
  """Several sources as one. Each one's rows are evenly spaced, so every batch has its share.

  Each source keeps its own order and epochs. A row is a function of its counter alone.
  """

  def __init__(self, sources: Sequence[Sampler], weights: Sequence[float]) -> None:
    self._sources, self.layout = sources, sources[0].layout
    self._counts = np.maximum(np.rint(np.divide(weights, sum(weights)) * PERIOD), 1).astype(int)
    turns = np.concatenate([np.arange(count) for count in self._counts])
    owners = np.repeat(np.arange(len(sources)), self._counts)
    order = np.argsort((turns + 0.5) / self._counts[owners], kind="stable")
    self._owners, self._turns = owners[order], turns[order]

  @property
  def rows_per_epoch(self) -> int:
    """The rows before any source starts its second epoch."""
    periods, turns = np.divmod([source.rows_per_epoch for source in self._sources], self._counts)
    places = np.flatnonzero(self._turns == turns[self._owners])
    return int((periods[self._owners[places]] * len(self._owners) + places).min())

  def rows(
    self, counters: Int[np.ndarray, "B"], mask_rate: float | None = None
  ) -> dict[str, np.ndarray]:
    periods, places = np.divmod(counters, len(self._owners))
    owners = self._owners[places]
    own_counters = periods * self._counts[owners] + self._turns[places]
    parts = [self._sources[n].rows(own_counters[owners == n], mask_rate) for n in np.unique(owners)]
    order = np.argsort(np.argsort(owners, kind="stable"))
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


RowSource = Sampler | Mixture
