"""A number for one text or two, on any scale, learned by squared error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from plmx import log
from plmx.config.defaults import Config
from plmx.data.review import Line, Mistake, Review, worst_of
from plmx.data.task_files import texts
from plmx.data.task_files.texts import Texts
from plmx.data.task_rows import TaskRows
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.models.heads import SCALE, Head, Outputs, scale_of
from plmx.tasks.base import Batch
from plmx.tasks.finetuning import sample
from plmx.tasks.finetuning.kind import Prediction, SequenceKind
from plmx.tasks.finetuning.metrics import score_metrics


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
  def labels(cls, config: Config, examples: Sequence[Texts]) -> tuple[str, ...]:
    scores = [example.label for example in examples]
    log.info(f"The scores run from {min(scores):g} to {max(scores):g}.")
    return ("score",)

  @classmethod
  def measure(
    cls, config: Config, trained: Sequence[Texts], tokenizer: Tokenizer, before: Head
  ) -> dict[str, Any]:
    """A new head starts near 0 and moves by about the learning rate, so it needs small targets."""
    if not config.task.standardize:
      return {}
    scores = np.array([example.label for example in trained], np.float64)
    return {SCALE: [float(scores.mean()), float(scores.std()) if np.ptp(scores) else 1.0]}

  def targets(self, examples: Sequence[Texts]) -> Float[np.ndarray, "N"]:
    return np.array([example.label for example in examples], np.float32)

  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    _, deviation = scale_of(self.head)
    return ((outputs["logits"][:, 0] - batch["targets"]) / deviation) ** 2

  def divergence(
    self, outputs: Outputs, taught: Outputs, batch: Batch, temperature: float
  ) -> Float[Array, "B"]:
    return self.loss(outputs, {"targets": taught["logits"][:, 0]})

  def predict(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> list[Prediction]:
    return [{"score": score} for score in reduced[:, 0].tolist()]

  def score(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> dict[str, float]:
    return score_metrics(np.array([e.label for e in examples]), reduced[:, 0].astype(float))

  def gold(self, example: Texts) -> float:
    return example.label

  def review(self, examples: Sequence[Texts], rows: TaskRows, reduced: Any) -> Review:
    def mistake(example: Texts, found: float) -> Mistake:
      scores = [Line("Gold", f"{example.label:g}"), Line("Model", f"{found:.4g}")]
      return Mistake(abs(found - example.label), example.place, self.shown(example) + scores)

    mistakes = map(mistake, examples, reduced[:, 0].tolist())
    return Review(worst_of(mistakes), "whose score is farthest from the gold one")

  def target(self, row: Batch) -> dict[str, Any]:
    return {"score": float(f"{row['targets']:.7g}")}
