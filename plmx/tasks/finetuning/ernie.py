"""ERNIE's two tasks, which label marked mentions: entity typing and relation classification."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float, Int

from plmx.config.defaults import Config
from plmx.data.layout import Spans
from plmx.data.review import Line, Mark
from plmx.data.tables.records import Options
from plmx.data.task_files import mentions
from plmx.data.task_files.mentions import Marked, Span
from plmx.data.task_rows import Pieces, TaskRows, tokenize
from plmx.data.tokenizers import Tokenizer
from plmx.data.tokenizers.new_words import add_special_tokens
from plmx.errors import Error
from plmx.models.heads import Head
from plmx.tasks.finetuning import sample
from plmx.tasks.finetuning.classify import Classify, Multilabel
from plmx.tasks.finetuning.kind import SequenceKind
from plmx.tasks.finetuning.metrics import loose_macro, macro_precision_and_recall

_NO_RELATION = ("na", "no_relation", "other", "none")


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
  def like(cls, trained: Sequence[Any], options: Options) -> Options:
    return options

  @classmethod
  def extended(cls, config: Config, tokenizer: Tokenizer) -> Tokenizer:
    is_new = config.data.markers == "tokens"
    return add_special_tokens(tokenizer, cls.markers["tokens"]) if is_new else tokenizer

  @classmethod
  def new_head(cls, config: Config, examples: Sequence[Any], tokenizer: Tokenizer) -> Head:
    options = {"summary_dropout": config.model.summary_dropout}
    return Head("sequence", cls.labels(config, examples), cls.name, options)

  def shown(self, example: Marked) -> list[Line]:
    names = [""] if len(example.spans) == 1 else ["head", "tail"]
    marks = [Mark(*span, name) for span, name in zip(example.spans, names, strict=True)]
    return [Line("Text", example.text, marks)]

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


class EntityTyping(MarkedKind, Multilabel):
  """The types of one mention, which stands between two [ENT]."""

  name = "entity_typing"
  metrics = ("f1", "loose_macro_f1", "macro_f1", "accuracy")
  saved_options = {"data.markers": "tokens", "task.always_top": False}
  markers = {"tokens": ("[ENT]",), "characters": ("。",)}
  examples = staticmethod(mentions.typed_mentions)  # type: ignore[assignment]
  read = staticmethod(mentions.read_typed_mentions)
  sample = staticmethod(sample.typed_mentions)

  @classmethod
  def new_head(cls, config: Config, examples: Sequence[Any], tokenizer: Tokenizer) -> Head:
    head = super().new_head(config, examples, tokenizer)
    return dataclasses.replace(head, options={**head.options, "unbiased": True})

  def is_on(self, logits: Float[np.ndarray, "*N C"]) -> Bool[np.ndarray, "*N C"]:
    is_top = np.arange(logits.shape[-1]) == logits.argmax(-1)[..., None]
    return (logits > 0) | (is_top & self.options["always_top"])

  def score(self, examples: Sequence[Any], rows: TaskRows, reduced: Any) -> dict[str, float]:
    loose = loose_macro(rows.by_row["targets"], self.is_on(reduced))
    return super().score(examples, rows, reduced) | loose


class Relation(MarkedKind, Classify):
  """The relation between a head, which stands between two [HD], and a tail between two [TL]."""

  name = "relation"
  metrics = ("f1", "macro_f1", "accuracy")
  saved_options = {"data.markers": "tokens", "task.null_label": None}
  markers = {"tokens": ("[HD]", "[TL]"), "characters": ("#", "$")}
  examples = staticmethod(mentions.related_mentions)  # type: ignore[assignment]
  sample = staticmethod(sample.relations)

  @staticmethod
  def usual_null(labels: Sequence[str]) -> int | None:
    return next((n for n, label in enumerate(labels) if label.lower() in _NO_RELATION), None)

  def score(self, examples: Sequence[Any], rows: TaskRows, reduced: Any) -> dict[str, float]:
    macro = macro_precision_and_recall(rows.by_row["targets"], reduced.argmax(1))
    return super().score(examples, rows, reduced) | macro
