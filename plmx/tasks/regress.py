"""A number for one text or two, learned by squared error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from plmx import log
from plmx.data.task_files import texts
from plmx.data.task_files.texts import Texts
from plmx.data.task_rows import TaskRows
from plmx.data.tokenizer import Tokenizer
from plmx.errors import Error
from plmx.models.task_heads import Head, Outputs
from plmx.tasks.base import Batch
from plmx.tasks.finetuning import sample
from plmx.tasks.finetuning.kind import Kind, Prediction
from plmx.tasks.finetuning.sequence import SequenceKind
from plmx.tasks.finetuning.task import task_of
from plmx.tasks.metrics.labels import score_metrics

_WITHIN_REACH = 20  # A new head starts near 0, and moves by about the learning rate a step.


class Regress(SequenceKind):
  name = "regress"
  metrics = ("spearman", "pearson")
  read_labelled = staticmethod(texts.read_scores)
  sample = staticmethod(sample.scores)

  def __init__(self, tokenizer: Tokenizer, head: Head) -> None:
    super().__init__(tokenizer, head)
    if len(head.labels) > 1:
      raise Error(f"The model has {len(head.labels)} outputs, but regress needs one. Use classify.")

  @classmethod
  def labels(cls, config: Any, examples: Sequence[Texts]) -> tuple[str, ...]:
    scores = [example.label for example in examples]
    log.info(f"The scores run from {min(scores):g} to {max(scores):g}.")
    if max(map(abs, scores)) > _WITHIN_REACH:
      log.warn("Fine-tuning is too short to reach scores that large. Scale them to about 0 to 5.")
    return ("score",)

  def targets(self, examples: Sequence[Texts]) -> Float[np.ndarray, "N"]:
    return np.array([example.label for example in examples], np.float32)

  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    return (outputs["logits"][:, 0] - batch["targets"]) ** 2

  def predict(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> list[Prediction]:
    return [{"score": score} for score in reduced[:, 0].tolist()]

  def score(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> dict[str, float]:
    return score_metrics(np.array([e.label for e in examples]), reduced[:, 0].astype(float))

  def target(self, row: Batch) -> dict[str, Any]:
    return {"score": round(float(row["targets"]), 6)}


KIND: type[Kind] = Regress
TASK = task_of(KIND)
