"""Multiple choice: one score for each option, and a softmax across them."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from plmx.config.defaults import Config
from plmx.data.layout import Spans
from plmx.data.packing import PLACES
from plmx.data.review import Label, Line, Mistake, Review, worst_of
from plmx.data.task_files import choices
from plmx.data.task_files.choices import Choices
from plmx.data.task_rows import TaskRows, tokenize, truncated_lengths
from plmx.data.tokenizers import Tokenizer
from plmx.kernels.attention import MASK_VALUE
from plmx.kernels.dropout import fold_in
from plmx.models.heads import Head, HeadedModel, Outputs
from plmx.models.layers import RowKeys
from plmx.tasks.base import Batch, Tree
from plmx.tasks.finetuning import sample
from plmx.tasks.finetuning.classify import LEAST_LIKELY, most_likely, verdict
from plmx.tasks.finetuning.kind import Kind, Prediction
from plmx.tasks.text import ENTITY_INPUTS, TOKEN_INPUTS

_BY_OPTION = (*TOKEN_INPUTS, *ENTITY_INPUTS, PLACES, "class_positions")


def _segments(example: Choices, option: str) -> tuple[str, str]:
  if example.passage:
    return example.passage, f"{example.question} {option}"
  return example.question, option


class Choice(Kind):
  name = "choice"
  head_kinds = ("choice",)
  metrics = ("accuracy",)
  training_length = 384
  examples = staticmethod(choices.from_table)
  sample = staticmethod(sample.choices)

  @classmethod
  def new_head(cls, config: Config, examples: Sequence[Choices], tokenizer: Tokenizer) -> Head:
    return Head("choice", (), cls.name, {"summary_dropout": config.model.summary_dropout})

  def encode(self, examples: Sequence[Choices]) -> TaskRows:
    counts, layout = [len(example.options) for example in examples], self.tokenizer.layout(2)
    shape = (len(examples), max(counts), 2)
    texts = [
      text
      for example in examples
      for n in range(shape[1])
      for text in (_segments(example, example.options[n]) if n < len(example.options) else ("", ""))
    ]
    pieces = tokenize(self.tokenizer, texts)
    starts, stops = pieces.starts.reshape(shape), pieces.stops.reshape(shape)
    kept = truncated_lengths(stops - starts, self.room(layout, 2))
    self.warn_of_cuts(examples, (kept < stops - starts).any((1, 2)))
    # What is asked stands at the end of a question, so the segment that holds it keeps its end.
    has_question = np.array([[[not e.passage, bool(e.passage)]] for e in examples])
    starts = np.where(has_question, stops - kept, starts)
    by_row = {
      "is_option": np.arange(shape[1]) < np.array(counts)[:, None],
      "targets": np.array([example.label or 0 for example in examples], np.int32),
    }
    return TaskRows(layout, pieces, Spans(starts, starts + kept), np.arange(len(examples)), by_row)

  def apply(self, module: HeadedModel, params: Tree, batch: Batch, keys: RowKeys) -> Outputs:
    shape = batch["is_option"].shape
    inputs = {name: batch[name] for name in _BY_OPTION if name in batch}
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), inputs)
    keys = None if keys is None else fold_in(keys[:, None], jnp.arange(shape[1])).reshape(-1)
    logits = super().apply(module, params, flat, keys)["logits"].reshape(shape)
    return {"logits": jnp.where(batch["is_option"], logits, MASK_VALUE)}

  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    return optax.softmax_cross_entropy_with_integer_labels(outputs["logits"], batch["targets"])

  def predict(self, examples: Sequence[Choices], rows: TaskRows, reduced: Any) -> list[Prediction]:
    return [
      most_likely(e.names, logits[: len(e.names)]) | {"answer": e.options[logits.argmax()]}
      for e, logits in zip(examples, reduced, strict=True)
    ]

  def score(self, examples: Sequence[Choices], rows: TaskRows, reduced: Any) -> dict[str, float]:
    return {"accuracy": float(np.mean(reduced.argmax(1) == rows.by_row["targets"]))}

  def gold(self, example: Choices) -> str:
    return example.names[example.label]

  def review(self, examples: Sequence[Choices], rows: TaskRows, reduced: Any) -> Review:
    confusions, mistakes = collections.Counter[tuple[Label, Label]](), []
    for example, said in zip(examples, self.predict(examples, rows, reduced), strict=True):
      gold = self.gold(example)
      confusions[gold, said["label"]] += 1
      if gold != said["label"]:
        asked = Line("Passage", example.passage), Line("Question", example.question)
        lines = [*(line for line in asked if line.text), *map(Line, example.names, example.options)]
        mistakes.append(Mistake(-said["scores"][gold], example.place, lines + verdict(gold, said)))
    return Review(worst_of(mistakes), LEAST_LIKELY, confusions)

  def target(self, row: Batch) -> dict[str, Any]:
    return {"option": int(row["targets"])}
