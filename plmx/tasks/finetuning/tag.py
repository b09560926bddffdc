"""A tag for each word, from its first piece. A long text is read in windows, so no word is lost."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from plmx.config.defaults import Config
from plmx.data.layout import Spans
from plmx.data.review import Label, Line, Mark, Mistake, Review, worst_of
from plmx.data.tables.values import as_count, as_number
from plmx.data.tagging import OUTSIDE, entities, mark_no_spans, parse, spelt_out
from plmx.data.task_files import sentences, units
from plmx.data.task_files.sentences import Sentence
from plmx.data.task_rows import Pieces, TaskRows, tokenize, windows
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.models.heads import Head, Outputs
from plmx.tasks import teacher
from plmx.tasks.base import Batch, Tree
from plmx.tasks.finetuning import sample, weighting
from plmx.tasks.finetuning.kind import Kind, Prediction, choose_labels
from plmx.tasks.finetuning.metrics import tag_metrics


def _pieces_by_word(
  tokenizer: Tokenizer, examples: Sequence[Sentence]
) -> tuple[Pieces, Int[np.ndarray, "T"]]:
  """And for each word's first piece, the word's number among all words; -1 for the others."""
  found = tokenize(tokenizer, [example.text for example in examples])
  filler = tokenizer.find_special("unk") or tokenizer.special("pad")
  ids, offsets, firsts, count = [], [], [], 0
  for example, start, stop in zip(examples, found.starts, found.stops, strict=True):
    # A piece may start with the space before its word.
    owners = np.searchsorted(
      [end for _, end in example.words], found.offsets[start:stop, 0], "right"
    )
    # A word that the tokenizer deletes, such as a zero-width space, still needs its tag.
    lost = np.setdiff1d(np.arange(len(example.words)), owners)
    at = np.searchsorted(owners, lost)
    ids.append(np.insert(found.ids[start:stop], at, filler))
    offsets.append(np.insert(found.offsets[start:stop], at, 0, axis=0))
    owners = np.insert(owners, at, lost)
    is_first = (np.diff(owners, prepend=-1) > 0) & (owners < len(example.words))
    firsts.append(np.where(is_first, count + owners, -1))
    count += len(example.words)
  bounds = np.cumsum([0, *map(len, ids)])
  pieces = Pieces(
    np.concatenate(ids), np.concatenate(offsets), bounds[:-1], bounds[1:], found.texts
  )
  return pieces, np.concatenate(firsts)


def _is_scored(batch: Batch) -> Bool[Array, "B L"]:
  """Each word counts in one window only."""
  sources, home = batch["sources"], batch["home"]
  return (batch["words"] >= 0) & (home[:, :1] <= sources) & (sources < home[:, 1:])


class Tag(Kind):
  name = "tag"
  head_kinds = ("tagging",)
  metrics = ("f1", "macro_f1", "word_macro_f1")
  saved_options = {"data.window_step": None, "data.window_overlap": None, "data.units": None}
  examples = staticmethod(sentences.from_table)
  read = staticmethod(sentences.read_sentences)
  sample = staticmethod(sample.tagged)

  @classmethod
  def new_head(cls, config: Config, examples: Sequence[Sentence], tokenizer: Tokenizer) -> Head:
    labels = choose_labels(config, [tag for e in examples for tag in e.tags or ()], least=2)
    if all(as_number(label) is not None for label in labels):
      raise Error(
        f"The tags of {config.data.path} are numbers, which do not say where an entity begins. "
        "Name them in order, as in --config.data.labels=O,B-PER,I-PER."
      )
    return Head("tagging", labels, cls.name)

  @classmethod
  def measure(
    cls, config: Config, trained: Sequence[Sentence], tokenizer: Tokenizer, before: Head
  ) -> dict[str, Any]:
    words = (example.text[start:end] for example in trained for start, end in example.words)
    return {"units": config.data.units or units.find(words)}

  def _as_spans(self, tags: list[str]) -> list[str]:
    """Two nouns in a row are two words, not one entity."""
    return [f"S-{tag}" for tag in tags] if self._marks_no_spans else tags

  @functools.cached_property
  def _marks_no_spans(self) -> bool:
    return mark_no_spans(self.head.labels)

  def _gold(self, example: Sentence) -> list[str]:
    """Its tags in the model's spelling. A role that training lacked is a miss, not a mistake."""
    labels, gold = self.head.labels, []
    for n, tag in enumerate(example.tags or ()):
      found = self.label_ids.find(tag)
      if found is None and 0 <= as_count(tag) < len(labels):
        found = int(tag)
      if found is None and parse(tag)[1] not in {parse(label)[1] for label in (*labels, OUTSIDE)}:
        self.label_ids.of(tag, example.place_of(n))
      gold.append(tag if found is None else labels[found])
    return gold

  def encode(self, examples: Sequence[Sentence]) -> TaskRows:
    layout, (pieces, words) = self.tokenizer.layout(1), _pieces_by_word(self.tokenizer, examples)
    sizes = self.room(layout, 1), self.options["window_step"], self.options["window_overlap"]
    table = np.array(
      [
        (n, *window)
        for n, span in enumerate(zip(pieces.starts.tolist(), pieces.stops.tolist(), strict=True))
        for window in windows(*span, *sizes)
      ],
      np.int32,
    )
    by_token = {"words": words}
    if examples[0].tags is not None:
      ids = {label: n for n, label in enumerate(self.head.labels)}
      targets = np.array([*(ids.get(tag, -1) for e in examples for tag in self._gold(e)), -1])
      by_token["targets"] = targets[words]
    spans = Spans(table[:, 1:2], table[:, 2:3])
    return TaskRows(layout, pieces, spans, table[:, 0], {"home": table[:, 3:]}, by_token)

  def class_weights(self, setting: str, trained: TaskRows) -> Float[np.ndarray, "C"]:
    """An entity type's name stands for each of its tags."""
    targets, types = trained.by_token["targets"], [parse(tag)[1] for tag in self.head.labels]
    return weighting.of_classes(setting, self.head.labels, targets[targets >= 0], types)

  def weight(self, batch: Batch) -> Float[Array, "B"]:
    return (_is_scored(batch) & (batch["targets"] >= 0)).sum(1, dtype=np.float32)

  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    targets = batch["targets"]
    losses = weighting.cross_entropy(outputs["logits"], targets.clip(0), batch.get("class_weights"))
    return losses.sum(1, where=_is_scored(batch) & (targets >= 0))

  def divergence(
    self, outputs: Outputs, taught: Outputs, batch: Batch, temperature: float
  ) -> Float[Array, "B"]:
    by_token = teacher.divergence(outputs["logits"], taught["logits"], temperature)
    return by_token.sum(1, where=_is_scored(batch) & (batch["targets"] >= 0))

  def postprocess(self, outputs: Outputs, batch: Batch) -> Tree:
    logits = outputs["logits"]
    reduced = {
      "words": jnp.where(_is_scored(batch), batch["words"], -1),
      "tags": logits.argmax(-1),
      "scores": jax.nn.softmax(logits).max(-1),
    }
    padding = ((0, 0), (0, self.length - logits.shape[1]))
    return {name: jnp.pad(x, padding, constant_values=-1) for name, x in reduced.items()}

  def _tagged(self, examples: Sequence[Sentence], reduced: Tree) -> list[tuple[list[str], Any]]:
    """Each sentence's tags and their probabilities."""
    is_word = reduced["words"] >= 0
    order = np.argsort(reduced["words"][is_word])
    bounds = np.cumsum([len(example.words) for example in examples])[:-1]
    tags, scores = (np.split(reduced[name][is_word][order], bounds) for name in ("tags", "scores"))
    return [([self.head.labels[n] for n in t], s) for t, s in zip(tags, scores, strict=True)]

  def predict(
    self, examples: Sequence[Sentence], rows: TaskRows, reduced: Tree
  ) -> list[Prediction]:
    predictions: list[Prediction] = []
    for example, (tags, scores) in zip(examples, self._tagged(examples, reduced), strict=True):
      text, words = example.given or (example.text, example.words)
      found = spelt_out(entities(self._as_spans(tags)), text, words, scores)
      given = {} if example.is_raw else {"text": example.text, "tags": tags}
      predictions.append({**given, "entities": found})
    return predictions

  def score(self, examples: Sequence[Sentence], rows: TaskRows, reduced: Tree) -> dict[str, float]:
    found = [self._as_spans(tags) for tags, _ in self._tagged(examples, reduced)]
    return tag_metrics([self._as_spans(self._gold(example)) for example in examples], found)

  def _marks(self, example: Sentence, tags: list[str]) -> list[Mark]:
    """The entities, in the characters of the text as it was given."""
    _, words = example.given or (example.text, example.words)
    found = entities(self._as_spans(tags))
    return [Mark(words[first][0], words[stop - 1][1], kind) for kind, first, stop in found]

  def gold(self, example: Sentence) -> list[dict[str, Any]]:
    text, _ = example.given or (example.text, example.words)
    return [
      {"text": text[start:end], "type": kind, "start": start, "end": end}
      for start, end, kind, _ in self._marks(example, self._gold(example))
    ]

  def review(self, examples: Sequence[Sentence], rows: TaskRows, reduced: Tree) -> Review:
    """One type is taken for another only if both entities have the same words."""
    confusions, mistakes = collections.Counter[tuple[Label, Label]](), []
    for example, (tags, _) in zip(examples, self._tagged(examples, reduced), strict=True):
      gold, found = self._marks(example, self._gold(example)), self._marks(example, tags)
      ours, theirs = ({mark[:2]: mark.label for mark in marks} for marks in (gold, found))
      confusions.update((ours.get(span), theirs.get(span)) for span in ours | theirs)
      if wrong := set(gold) ^ set(found):
        text, _ = example.given or (example.text, example.words)
        lines = [
          Line(who, text, [mark._replace(is_wrong=mark in wrong) for mark in marks])
          for who, marks in {"Gold": gold, "Model": found}.items()
        ]
        mistakes.append(Mistake(len(wrong), example.place, lines))
    return Review(
      worst_of(mistakes), "with most missed or wrong entities, which are red", confusions
    )

  def target(self, row: Batch) -> dict[str, Any]:
    is_scored = _is_scored(jax.tree.map(lambda x: x[None], row))[0] & (row["targets"] >= 0)
    pieces = self.tokenizer.pieces(row["ids"][is_scored])
    tags = [self.head.labels[n] for n in row["targets"][is_scored]]
    return {"tags": " ".join(map("{}/{}".format, pieces, tags))}
