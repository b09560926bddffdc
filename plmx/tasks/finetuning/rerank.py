"""A cross-encoder: one logit for how well a passage answers a query, from an embedder's files."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import optax
from jaxtyping import Array, Float

from plmx.config.defaults import Config
from plmx.data.embeddings import ranking, views
from plmx.data.embeddings.ranking import Judged
from plmx.data.review import Review
from plmx.data.tables.records import Options, Table
from plmx.data.task_files import texts
from plmx.data.task_files.texts import Texts
from plmx.data.task_rows import TaskRows
from plmx.errors import Error
from plmx.models.heads import Outputs
from plmx.tasks import teacher
from plmx.tasks.base import Batch
from plmx.tasks.finetuning import sample
from plmx.tasks.finetuning.kind import Prediction, SequenceKind


class Candidate(Texts):
  @property
  def group(self) -> tuple[str, ...]:
    """A query's passages are all trained on, or all held out."""
    return self.texts[:1]


def _candidates(row: Texts) -> list[Candidate]:
  query, *passages = row.texts
  labels = [row.label] if isinstance(row.label, float) else [1.0] + [0.0] * (len(passages) - 1)
  if not 0 <= labels[0] <= 1:
    raise Error(
      f"{row.place}: the score is {row.label:g}. Give scores from 0 to 1, or use regress."
    )
  return [
    Candidate(texts=(query, passage), label=label, place=row.place)
    for passage, label in zip(passages, labels, strict=False)
  ]


class Rerank(SequenceKind):
  name = "rerank"
  metrics = ("ndcg_at_10", "mrr")
  sample = staticmethod(sample.queries)

  @classmethod
  def examples(cls, table: Table, options: Options) -> list[Texts]:
    if not options.labelled:
      return texts.read_unlabelled(table, dataclasses.replace(options, num_texts=2))
    found = {
      each.texts: each for row in views.of_table(table, options) for each in _candidates(row)
    }
    if len({each.label for each in found.values()}) < 2:
      raise Error(f"{table.source} has no negatives to tell its passages from. Run `plmx mine`.")
    return list(found.values())

  @classmethod
  def labels(cls, config: Config, examples: Sequence[Texts]) -> tuple[str, ...]:
    return ("score",)

  def targets(self, examples: Sequence[Texts]) -> Float[np.ndarray, "N"]:
    return np.array([example.label for example in examples], np.float32)

  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    return optax.sigmoid_binary_cross_entropy(outputs["logits"][:, 0], batch["targets"])

  def divergence(
    self, outputs: Outputs, taught: Outputs, batch: Batch, temperature: float
  ) -> Float[Array, "B"]:
    return teacher.binary_divergence(outputs["logits"], taught["logits"], temperature)

  def predict(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> list[Prediction]:
    return [{"score": score} for score in reduced[:, 0].tolist()]

  def _ranked(
    self, examples: Sequence[Texts], reduced: Any
  ) -> tuple[list[Judged], list[list[int]]]:
    """Each query ranks its own passages."""
    by_query = collections.defaultdict(list)
    for number, example in enumerate(examples):
      by_query[example.texts[0]].append(number)
    groups = list(by_query.values())
    judged = [Judged({n: examples[n].label for n in g if examples[n].label}) for g in groups]
    hits = (ranking.Hits(np.array(group), reduced[group, 0]) for group in groups)
    return judged, ranking.rankings(judged, hits)

  def score(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> dict[str, float]:
    scores = ranking.mean_scores(*self._ranked(examples, reduced))
    return {name: scores[name] for name in self.metrics}

  def gold(self, example: Texts) -> float:
    return example.label

  def review(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> Review:
    judged, ranked = self._ranked(examples, reduced)
    queries = [examples[numbers[0]].texts[0] for numbers in ranked]
    return ranking.review(queries, judged, ranked, (example.texts[1] for example in examples))

  def target(self, row: Batch) -> dict[str, Any]:
    return {"score": float(row["targets"])}
