"""The rows of each step of contrastive training: after their prompts, cut, and sorted by length."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from plmx import log
from plmx.config.defaults import Config
from plmx.data.buckets import Epochs, Planned, choose_lengths, padded_lengths
from plmx.data.task_rows import Pieces, TaskRows
from plmx.models.pooling import Pooling
from plmx.tasks.contrastive_data import Data
from plmx.tasks.embedding_inputs import embedding_rows


class _Part(NamedTuple):
  views: list[TaskRows]
  epochs: Epochs


def _prompts(data: Data, pooling: Pooling) -> list[str]:
  """If the model has prompts for search, an anchor is a query, and the others are documents."""
  count, (query, document) = len(data.views), pooling.search_prompts
  if count > 1 and (query or document) and not data.has_scored_pairs:
    return [query, *[document] * (count - 1)]
  return [pooling.prompt()] * count


def _count_cuts(view: TaskRows) -> int:
  kept = (view.spans.stops - view.spans.starts)[:, 0]
  return int(np.sum(kept < view.pieces.stops - view.pieces.starts))


def _longest_texts(views: Sequence[TaskRows]) -> Int[np.ndarray, "N"]:
  return np.max([view.lengths for view in views], axis=0)


class TrainingRows:
  """If the data comes in parts, the first sets the lengths and the number of steps for all."""

  def __init__(self, config: Config, data: Data, pooling: Pooling) -> None:
    self._config, self._data, self._prompts = config, data, _prompts(data, pooling)
    seq_len = config.data.seq_len
    self._limit = min(seq_len, pooling.max_length or seq_len)
    views = self._cut(data.views, [self._limit] * len(data.views))
    if cut := sum(map(_count_cuts, views)):
      setting = "data.seq_len" if self._limit == seq_len else "task.max_length"
      log.info(f"{cut:,} texts are cut to {self._limit} tokens ({setting}) in training.")
    self._buckets = choose_lengths(_longest_texts(views), config.data.buckets, seq_len)
    (self._anchor_length,) = choose_lengths(views[0].lengths, 1, seq_len)
    self.lengths = padded_lengths(_longest_texts(views), self._buckets)  # Of the first part's rows.
    self._first = self._planned(views, 0)
    self._later = functools.lru_cache(2)(self._read_part)
    self.count, self.largest_step = len(self.lengths), self._first.epochs.longest_step
    if data.parts:
      self.count = data.parts.in_an_epoch * self._first.epochs.steps * config.batch_size

  def _cut(self, views: Sequence[Pieces], lengths: Sequence[int]) -> list[TaskRows]:
    return [
      embedding_rows(view, self._data.tokenizer, min(length, self._limit), prompt)
      for view, length, prompt in zip(views, lengths, self._prompts, strict=True)
    ]

  def _planned(self, views: list[TaskRows], number: int) -> _Part:
    padded = padded_lengths(_longest_texts(views), self._buckets)
    epochs = Epochs(padded, self._config.batch_size, self._config.seed + number)
    return _Part(views * 2 if len(views) == 1 else views, epochs)  # Dropout tells such twins apart.

  def _read_part(self, number: int) -> _Part:
    assert self._data.parts
    lengths = [self._anchor_length] + [self._buckets[-1]] * (len(self._prompts) - 1)
    return self._planned(self._cut(self._data.parts.views(number), lengths), number)

  @property
  def num_views(self) -> int:
    return len(self._first.views)

  def at(self, step: int) -> tuple[list[TaskRows], Planned]:
    """The views that a step draws from, and its rows among them."""
    number, step = divmod(step, self._first.epochs.steps) if self._data.parts else (0, step)
    part = self._later(number) if number else self._first
    return part.views, part.epochs.batch(step)

  def groups(self, length: int) -> list[tuple[slice, int]]:
    """The views that are encoded together, and their length. Short queries need less padding."""
    if 2 * self._anchor_length > length:
      return [(slice(0, self.num_views), length)]
    return [(slice(0, 1), self._anchor_length), (slice(1, self.num_views), length)]
