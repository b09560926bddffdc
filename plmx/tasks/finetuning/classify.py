"""One class, or any number of labels, for one text or two."""

import collections
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from jaxtyping import Array, Bool, Float, Int

from plmx import log
from plmx.config.defaults import Config
from plmx.data.review import Label, Line, Mistake, Review, worst_of
from plmx.data.tables.records import listed, warn_of
from plmx.data.tables.values import as_number
from plmx.data.task_files import texts
from plmx.data.task_files.texts import Texts
from plmx.data.task_rows import TaskRows
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.models.heads import Head, Outputs
from plmx.tasks import teacher
from plmx.tasks.base import Batch
from plmx.tasks.finetuning import sample, weighting
from plmx.tasks.finetuning.kind import Prediction, SequenceKind, choose_labels
from plmx.tasks.finetuning.metrics import class_metrics, label_set_metrics

_NEGATIVE = re.compile(r"(label_)?0|-1|false|neg(ative)?|no|no[nt]?[-_ ].*", re.IGNORECASE)
_POSITIVE = re.compile(r"true|pos(itive)?|yes", re.IGNORECASE)
_NO_RELATION = re.compile(r"0|(.*-)?false|no_relation", re.IGNORECASE)
_MANY_CLASSES = 20
LEAST_LIKELY = "whose gold answer the model found least likely"


def usual_null(labels: Sequence[str]) -> int | None:
  """The negative one of two classes, or the one among named relations that says there is none."""
  if len(labels) == 2:
    votes = [
      bool(_NEGATIVE.fullmatch(one) or _POSITIVE.fullmatch(other))
      for one, other in (labels, labels[::-1])
    ]
    return votes.index(True) if sum(votes) == 1 else None
  found = [n for n, label in enumerate(labels) if _NO_RELATION.fullmatch(label)]
  is_scale = sum(label.isdecimal() for label in labels) > 1 or "true" in labels
  return found[0] if len(found) == 1 and not is_scale else None


class Classify(SequenceKind):
  name = "classify"
  metrics: ClassVar[tuple[str, ...]] = ("accuracy", "f1", "macro_f1", "matthews")
  saved_options = {"task.null_label": None}
  read_labelled = staticmethod(texts.read_classes)
  sample = staticmethod(sample.classes)
  usual_null = staticmethod(usual_null)

  def __init__(self, tokenizer: Tokenizer, head: Head) -> None:
    super().__init__(tokenizer, head)
    if len(head.labels) < 2:
      raise Error("The model has one output, so it cannot classify. Use the task regress.")
    null = self.options["null_label"]
    self.null = self.usual_null(head.labels) if null is None else self.label_ids.find(str(null))
    if null is not None and self.null is None:
      raise Error(f"task.null_label is {null}, but the labels are {listed(head.labels)}. Give one.")
    if self.null is None and len(head.labels) == 2:
      log.info(
        f"The names {listed(head.labels)} do not say which class is positive, so f1 is the mean of "
        "both. For one class's, give the other as task.null_label."
      )

  @classmethod
  def labels(cls, config: Config, examples: Sequence[Texts]) -> tuple[str, ...]:
    labels = choose_labels(config, [example.label for example in examples], least=2)
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d+", label)) for label in labels)
    if not config.data.labels and (
      len(labels) > max(_MANY_CLASSES, len(examples) / 2) or fractions > _MANY_CLASSES / 2
    ):
      raise Error(
        f"{config.data.path} has {len(labels):,} labels on {len(examples):,} rows: "
        f"{listed(labels)}. For scores use task.kind=regress. Otherwise set data.label_column, or "
        "list the classes in data.labels."
      )
    counts = collections.Counter(example.label for example in examples)
    if len(examples) > _MANY_CLASSES * len(labels):
      lone = [
        f"{e.place}: {e.label!r}" for e in examples if e.label in labels and counts[e.label] == 1
      ]
      warn_of(lone, "label(s) occur only once. Check their spelling")
    return labels

  @classmethod
  def measure(
    cls, config: Config, trained: Sequence[Texts], tokenizer: Tokenizer, before: Head
  ) -> dict[str, Any]:
    """A start's null class stays one, unless it is a number, which any task may have."""
    null = before.options.get("null_label")
    if config.task.null_label is not None or null is None or as_number(null) is not None:
      return {}
    return {"null_label": null} if null in {example.label for example in trained} else {}

  def targets(self, examples: Sequence[Texts]) -> Int[np.ndarray, "N"]:
    return np.array([self.label_ids.of(e.label, e.place) for e in examples], np.int32)

  def class_weights(self, setting: str, trained: TaskRows) -> Float[np.ndarray, "C"]:
    return weighting.of_classes(setting, self.head.labels, trained.by_row["targets"])

  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    return weighting.cross_entropy(outputs["logits"], batch["targets"], batch.get("class_weights"))

  def predict(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> list[Prediction]:
    return [most_likely(self.head.labels, logits) for logits in reduced]

  def score(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> dict[str, float]:
    return class_metrics(
      rows.by_row["targets"], reduced.argmax(1), len(self.head.labels), self.null
    )

  def gold(self, example: Texts) -> str:
    return self.head.labels[self.label_ids.of(example.label, example.place)]

  def review(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> Review:
    said = self.predict(examples, rows, reduced)
    golds, found = list(map(self.gold, examples)), [each["label"] for each in said]
    mistakes = (
      Mistake(-each["scores"][gold], example.place, [*self.shown(example), *verdict(gold, each)])
      for example, gold, each in zip(examples, golds, said, strict=True)
      if gold != each["label"]
    )
    confusions = collections.Counter[tuple[Label, Label]](zip(golds, found, strict=True))
    return Review(worst_of(mistakes), LEAST_LIKELY, confusions)

  def target(self, row: Batch) -> dict[str, Any]:
    return {"label": self.head.labels[row["targets"]]}


def most_likely(names: Sequence[str], logits: Float[np.ndarray, "C"]) -> Prediction:
  scores = dict(zip(names, scipy.special.softmax(logits.astype(float)).tolist(), strict=True))
  label = names[int(logits.argmax())]
  return {"label": label, "score": scores[label], "scores": scores}


def verdict(gold: str, said: Prediction) -> list[Line]:
  """For a report: the gold class and the model's, each with the probability that it got."""
  classes = {"Gold": gold, "Model": said["label"]}
  return [Line(who, f"{name} ({said['scores'][name]:.1%})") for who, name in classes.items()]


class Multilabel(SequenceKind):
  """A label is on if its logit is above 0."""

  name = "multilabel"
  metrics: ClassVar[tuple[str, ...]] = ("f1", "macro_f1", "accuracy")
  read_labelled = staticmethod(texts.read_label_sets)
  sample = staticmethod(sample.label_sets)

  @classmethod
  def labels(cls, config: Config, examples: Sequence[Texts]) -> tuple[str, ...]:
    return choose_labels(config, [name for e in examples for name in e.label], least=1)

  def targets(self, examples: Sequence[Texts]) -> Bool[np.ndarray, "N C"]:
    targets = np.zeros((len(examples), len(self.head.labels)), bool)
    for row, example in zip(targets, examples, strict=True):
      row[[self.label_ids.of(name, example.place) for name in example.label]] = True
    return targets

  def class_weights(self, setting: str, trained: TaskRows) -> Float[np.ndarray, "C"]:
    return weighting.of_positives(setting, self.head.labels, trained.by_row["targets"])

  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    losses = optax.sigmoid_binary_cross_entropy(outputs["logits"], batch["targets"])
    if "class_weights" in batch:
      losses *= jnp.where(batch["targets"], batch["class_weights"], 1)
    return losses.mean(1)

  def divergence(
    self, outputs: Outputs, taught: Outputs, batch: Batch, temperature: float
  ) -> Float[Array, "B"]:
    return teacher.binary_divergence(outputs["logits"], taught["logits"], temperature)

  def is_on(self, logits: Float[np.ndarray, "*N C"]) -> Bool[np.ndarray, "*N C"]:
    return logits > 0

  def _names(self, is_on: Bool[np.ndarray, "C"]) -> list[str]:
    return [self.head.labels[n] for n in np.flatnonzero(is_on)]

  def predict(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> list[Prediction]:
    return [
      {
        "labels": self._names(self.is_on(logits)),
        "scores": dict(zip(self.head.labels, scipy.special.expit(logits).tolist(), strict=True)),
      }
      for logits in reduced
    ]

  def score(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> dict[str, float]:
    return label_set_metrics(rows.by_row["targets"], self.is_on(reduced))

  def gold(self, example: Texts) -> list[str]:
    return self._names(self.targets([example])[0])

  def review(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> Review:
    confusions, mistakes = collections.Counter[tuple[Label, Label]](), []
    answers = zip(examples, rows.by_row["targets"], self.is_on(reduced), reduced, strict=True)
    for example, gold, found, logits in answers:
      confusions.update((name, name) for name in self._names(gold & found))
      confusions.update((name, None) for name in self._names(gold & ~found))
      confusions.update((None, name) for name in self._names(found & ~gold))
      if (gold != found).any():
        sets = {"Gold": gold, "Model": found}
        lines = [Line(who, ", ".join(self._names(on)) or "(none)") for who, on in sets.items()]
        severity = float(np.abs(logits[gold != found]).sum())
        mistakes.append(Mistake(severity, example.place, [*self.shown(example), *lines]))
    return Review(worst_of(mistakes), "whose wrong labels the model was surest of", confusions)

  def target(self, row: Batch) -> dict[str, Any]:
    return {"labels": self._names(row["targets"])}
