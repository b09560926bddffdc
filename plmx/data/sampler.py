"""Masked-LM rows, built a whole batch at a time as a pure function of (seed, row counter)."""

import dataclasses
import math
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Int

from plmx.data.chunks import Chunks, Documents
from plmx.data.graph import LinkOptions
from plmx.data.layout import Rows
from plmx.data.masking import Candidates, Masking
from plmx.data.masking.checked import checked_choice
from plmx.data.pairs import PairScheme
from plmx.data.random import RowRandom, shuffled

_MASKED, _RANDOM = 0.8, 0.1  # Shares of the chosen tokens. The rest are predicted unchanged.


class Annotator(Protocol):
  """Something beside the tokens that rows carry, such as entities."""

  def select(self, documents: Documents, chunks: Chunks) -> Chunks:
    """The chunks that are worth a row."""

  def annotate(self, documents: Documents, rows: Rows) -> dict[str, np.ndarray]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
  """The `data.*` settings, with the schemes looked up."""

  seq_len: int
  pairs: type[PairScheme]
  masking: Masking
  mask_rate: float = 0.15
  max_predictions: int | None = None
  short_rate: float = 0.1
  links: LinkOptions = LinkOptions()
  annotator: Annotator | None = None

  @property
  def num_predictions(self) -> int:
    return min(self.max_predictions or math.ceil(self.mask_rate * self.seq_len), self.seq_len)


class Sampler:
  """An endless stream of rows. Each epoch visits every chunk once, with new pairs and masks."""

  def __init__(self, documents: Documents, recipe: Recipe, seed: int, number: int = 0) -> None:
    self._number = number  # Of its corpus in a mixture.
    self._corpus, self._recipe, self._seed = documents.corpus, recipe, seed
    self._tokenizer = documents.corpus.tokenizer
    self._mask_id = self._tokenizer.special("mask")
    self.layout = self._tokenizer.layout(recipe.pairs.num_segments)
    self.pairs = recipe.pairs(
      documents, recipe.seq_len - self.layout.num_special, recipe.short_rate, recipe.links
    )
    if recipe.annotator:
      self.pairs.chunks = recipe.annotator.select(documents, self.pairs.chunks)

  @property
  def rows_per_epoch(self) -> int:
    return len(self.pairs.chunks)

  def rows(self, counters: Int[np.ndarray, "B"]) -> dict[str, np.ndarray]:
    """The rows at these places in the stream."""
    random, length = RowRandom.of(self._seed, counters), self._recipe.seq_len
    chunks = self.pairs.chunks[shuffled(self._seed, counters, self.rows_per_epoch)]
    segments = self.pairs.draw(chunks, random)
    rows = self.layout.assemble(self._corpus.tokens, segments.spans, length)
    columns = np.arange(length, dtype=np.int32)
    corrupted = self._corrupt(rows.ids, self._choose(rows, random), random)
    documents = self.pairs.documents
    if documents.is_held_out:  # B may be from a training document, whose words must not be scored.
      sources = np.take_along_axis(rows.sources, corrupted["target_positions"], axis=1)
      corrupted["is_target"] &= documents.hold(sources)
    annotator = self._recipe.annotator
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

  def _choose(self, rows: Rows, random: RowRandom) -> Bool[np.ndarray, "B L"]:
    recipe, allowed = self._recipe, rows.sources >= 0
    word_starts = self._corpus.word_starts[rows.sources] | ~np.roll(allowed, 1, axis=1)
    word_starts[:, 0] = True
    budget = np.clip(np.rint(recipe.mask_rate * rows.lengths), 1, recipe.num_predictions).astype(
      np.int64
    )
    candidates = Candidates(
      rows.ids, allowed, word_starts & allowed, budget, rows.sources, self._corpus
    )
    return checked_choice(recipe.masking, candidates, random, recipe.num_predictions)

  def _corrupt(
    self, ids: Int[np.ndarray, "B L"], chosen: Bool[np.ndarray, "B L"], random: RowRandom
  ) -> dict[str, np.ndarray]:
    width, ordinary = self._recipe.num_predictions, self._tokenizer.ordinary_ids
    is_target = np.arange(width) < chosen.sum(1)[:, None]
    positions, targets = np.zeros((2, *is_target.shape), np.int32)
    positions[is_target], targets[is_target] = np.nonzero(chosen)[1], ids[chosen]
    fate = random.uniform("fate", width)
    random_ids = ordinary[random.below("random id", len(ordinary), width)]
    shown = np.select(
      [fate < _MASKED, fate < _MASKED + _RANDOM], [self._mask_id, random_ids], targets
    )
    corrupted = ids.copy()
    corrupted[chosen] = shown[is_target]
    return {
      "ids": corrupted,
      "target_positions": positions,
      "targets": targets,
      "is_target": is_target,
    }
