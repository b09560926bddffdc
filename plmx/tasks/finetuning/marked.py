"""What the kinds that label marked mentions have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Int

from plmx.data.layout import Spans
from plmx.data.new_words import add_special_tokens
from plmx.data.task_files.mentions import Marked, Span
from plmx.data.task_rows import Pieces, TaskRows, tokenize
from plmx.data.tokenizer import Tokenizer
from plmx.errors import Error
from plmx.models.task_heads import Head
from plmx.tasks.finetuning.sequence import SequenceKind


def _with_markers(
  ids: Int[np.ndarray, "T"],
  offsets: Int[np.ndarray, "T 2"],
  spans: Sequence[Span],
  markers: Sequence[int],
  room: int,
) -> tuple[Int[np.ndarray, "K"], Int[np.ndarray, "K 2"]]:
  """If they are more than `room`, the tokens farthest from a mention go. A marker never does."""
  places, distances = [], np.full(len(ids), len(ids))
  for (start, end), marker in zip(spans, markers, strict=True):
    first = int(np.searchsorted(offsets[:, 1], start, "right"))
    stop = max(int(np.searchsorted(offsets[:, 0], end)), first)
    places += [(first, 1, marker), (stop, 0, marker)]  # At one place, closing precedes opening.
    columns = np.arange(len(ids))
    distances = np.minimum(distances, np.maximum(first - columns, columns + 1 - stop).clip(0))
  at, _, tokens = zip(*sorted(places), strict=True)
  kept = np.sort(np.argsort(np.insert(distances, at, -1), kind="stable")[:room])
  return np.insert(ids, at, tokens)[kept], np.insert(offsets, at, 0, axis=0)[kept]


class MarkedKind(SequenceKind):
  """It comes first among a kind's bases, before the one that gives its loss and its labels."""

  markers: ClassVar[Mapping[str, tuple[str, ...]]]  # For each value of data.markers and mention.

  @classmethod
  def extended(cls, config: Any, tokenizer: Tokenizer) -> Tokenizer:
    is_new = config.data.markers == "tokens"
    return add_special_tokens(tokenizer, cls.markers["tokens"]) if is_new else tokenizer

  @classmethod
  def new_head(cls, config: Any, examples: Sequence[Any], tokenizer: Tokenizer) -> Head:
    options = {"summary_dropout": config.model.summary_dropout}
    return Head("sequence", cls.labels(config, examples), cls.name, options)

  def _marker_ids(self) -> list[int]:
    pieces = self.markers[self.options["markers"]]
    ids: list[Any] = [self.tokenizer.backend.token_to_id(piece) for piece in pieces]
    if None in ids:
      raise Error(
        f"The vocabulary of {self.tokenizer.source} lacks the marker {pieces[ids.index(None)]}. "
        "Fine-tune with data.markers=tokens."
      )
    return ids

  def encode(self, examples: Sequence[Marked]) -> TaskRows:  # type: ignore[override]
    layout, markers = self.tokenizer.layout(1), self._marker_ids()
    plain, room = tokenize(self.tokenizer, [e.text for e in examples]), self.room(layout, 2)
    parts = [
      _with_markers(plain.ids[start:stop], plain.offsets[start:stop], example.spans, markers, room)
      for example, start, stop in zip(examples, plain.starts, plain.stops, strict=True)
    ]
    is_cut = plain.stops - plain.starts + 2 * len(markers) > room
    self.warn_of_cuts(examples, is_cut)
    ids, offsets = map(np.concatenate, zip(*parts, strict=True))
    bounds = np.cumsum([0, *(len(part[0]) for part in parts)])
    links = [example.links for example in examples]
    pieces = Pieces(ids, offsets, bounds[:-1], bounds[1:], plain.texts, links)
    labelled: Any = examples
    targets = {} if examples[0].label is None else {"targets": self.targets(labelled)}
    spans = Spans(bounds[:-1, None], bounds[1:, None])
    return TaskRows(layout, pieces, spans, np.arange(len(examples)), targets)
