"""Trains any `Kind` through the one trainer."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plmx import log, plugins
from plmx.checkpoints.label_layer import with_labels_of
from plmx.checkpoints.saved_model import TEACHER
from plmx.config.defaults import Config
from plmx.data.buckets import (
  Epochs,
  Planned,
  choose_lengths,
  longest_in_random_batches,
  padded_lengths,
)
from plmx.data.knowledge.alignment import with_entities
from plmx.data.review import sameness
from plmx.data.tables.records import listed
from plmx.errors import Error, suggestion
from plmx.models.config import EncoderConfig
from plmx.models.heads import Head, HeadedModel, module_for, new_params
from plmx.tasks.base import Batch, Context, Output, Parameters, Tree
from plmx.tasks.finetuning import cache
from plmx.tasks.finetuning.kind import Kind
from plmx.tasks.finetuning.preparation import Encoded, Start
from plmx.tasks.teacher import Teacher, unpacked
from plmx.tasks.text import TextTask

_SAMPLED_ROWS = 1024
_LONGEST_ROWS = -1  # A step that is never trained. If its rows fit when packed, any step's do.
_LEAST_PACKED_BATCHES = 50  # Of an epoch. Fewer do not repay compiling for each number of rows.
_MOST_WORK_LEFT = 0.75


def rate_for(width: int) -> float:
  """Through the papers' usual rates: 3e-4 at a width of 128, 3e-5 at 768 and 2e-5 at 1,024."""
  return float(f"{min(3e-5 * (768 / width) ** 1.3, 1e-3):.0e}")


class FineTuning(TextTask):
  next_command = "plmx evaluate {run} --data FILE --report mistakes.html"

  def __init__(self, kind: type[Kind], config: Config) -> None:
    self._kind_class = kind
    super().__init__(config)
    data, metric = config.data, config.task.metric or kind.metrics[0]
    if metric not in (known := (*kind.metrics, "loss", "last")):
      raise Error(f"task.metric is {metric}, which {kind.name} lacks. {suggestion(metric, known)}")
    config.task.metric, self.best_by = metric, None if metric == "last" else metric
    if self.init_model is None:
      log.warn("init_from is unset, so the encoder starts from random weights and will score low.")
    if config.optimizer.learning_rate is None:
      config.optimizer.learning_rate = rate_for(config.model.hidden_size)
      log.info(
        f"optimizer.learning_rate is unset; for this width it is {config.optimizer.learning_rate}."
      )

    before = self.init_model.head if self.init_model else Head("none")
    kind.inherit(config, before)
    start = Start(kind, self.given_tokenizer, before, self.knowledge is not None)
    plain, self.kind, train, dev, test = cache.prepared(config, start)
    tokenizer = self.kind.tokenizer
    if plain.vocab_size <= (config.model.vocab_size or 0) < tokenizer.vocab_size:
      config.model.vocab_size = tokenizer.vocab_size
    if self.teacher:
      self.teacher = self._with_our_labels(self.teacher)
    self._train = self._with_entities(train, "the training examples")
    self._dev = self._scored = self._with_entities(dev, "the dev examples")
    self._test = self._with_entities(test, "the test examples") if test else None
    self._class_weights = None
    if config.task.class_weights:
      self._class_weights = self.kind.class_weights(config.task.class_weights, train.rows)
    layout = self._train.rows.layout
    if self.init_model is None and self.encoder_config.reads_types:
      types = 1 + max(slot.type_id for slot in layout.slots)
      config.model.num_token_types = max(config.model.num_token_types, types)
    self.use_tokenizer(tokenizer, layout)

    lengths, by_length = self._train.rows.lengths, data.batching == "by_length"
    scored = np.concatenate([split.rows.lengths for split in (self._dev, self._test) if split])
    if data.pack is None:
      data.pack = is_worth_packing(config, self.encoder_config, lengths)
    self.buckets, self._scored_buckets = buckets_of(config, lengths, scored)
    padded = padded_lengths(lengths, self.buckets)
    self._epochs = Epochs(padded, config.batch_size, config.seed, by_length)
    self._row_weight = self._mean_weight() if by_length and len(set(padded)) > 1 else None
    self.train_rows, self.eval_rows = len(padded), len(self._dev.rows)
    self.largest_step = _LONGEST_ROWS if data.pack else self._epochs.longest_step
    if not by_length:
      padded = padded_lengths(longest_in_random_batches(lengths, config.batch_size), self.buckets)
    sequences = np.prod(self._train.rows.spans.starts.shape[1:-1])
    self.flops_per_row = float(sequences * np.mean(self.encoder_config.flops_per_row(padded)))
    log.info(
      f"{train.num_examples:,} examples in {self.train_rows:,} rows train, "
      f"{dev.num_examples:,} are scored by {metric}, and {test.num_examples if test else 0:,} are "
      f"the test. Rows are {'packed into' if data.pack else 'padded to'} "
      f"{', '.join(map(str, self.buckets))} tokens."
    )

  def usual_length(self) -> int:
    """A trained head reads no less of a text than it does in `plmx evaluate`."""
    kind = self._kind_class
    if self.init_model is None or self.init_model.head.kind not in kind.head_kinds:
      return kind.training_length
    return max(kind.training_length, self.init_model.head.options.get("seq_len", kind.usual_length))

  def _with_our_labels(self, teacher: Teacher) -> Teacher:
    if not (model := with_labels_of(teacher.model, self.head)):
      theirs = teacher.model.head
      raise teacher.refusal(
        f"whose {theirs.kind} head for {listed(theirs.labels) or 'no labels'} does not fit this "
        f"{self.head.kind} head for {listed(self.head.labels) or 'no labels'}",
        "Fine-tune it on this task first.",
      )
    return dataclasses.replace(teacher, model=model)

  def _with_entities(self, split: Encoded, name: str) -> Encoded:
    return split._replace(rows=with_entities(split.rows, self.knowledge, name))

  def _mean_weight(self) -> float:
    """What every row counts as in a step's mean, where a batch holds rows of like length.

    By their own weights, a word in a batch of long rows would count for less than in a short one.
    """
    rows = self._train.rows
    stride = math.ceil(len(rows) / _SAMPLED_ROWS)
    sample = rows.batch(rows.by_length[stride // 2 :: stride], self.buckets[-1])
    return float(self.kind.weight(sample).mean())

  @property
  def head(self) -> Head:
    return self.kind.head

  @property
  def module(self) -> HeadedModel:
    return module_for(self.encoder_config, self.head)

  def init(self, key: PRNGKeyArray) -> Parameters:
    return self.with_teacher(new_params(self.module, key))

  def weights(self, batch: Batch) -> Mapping[str, Float[Array, "B"]]:
    weight = batch["mean_weight"] if "mean_weight" in batch else self.kind.weight(batch)
    return dict.fromkeys(("loss", "teacher_loss"), weight * batch["is_real"])

  def forward(self, params: Tree, batch: Batch, context: Context) -> Output:
    outputs = self.kind.apply(
      self.module, params, batch, batch["keys"] if context.training else None
    )
    if context.training and self._class_weights is not None:
      batch = {**batch, "class_weights": self._class_weights}
    losses = {"loss": self.kind.loss(outputs, batch) * batch["is_real"]}
    if (teacher := self.teacher) and context.training:
      module = module_for(teacher.encoder_config(self.encoder_config), teacher.model.head)
      taught = self.kind.apply(module, context.frozen[TEACHER], unpacked(batch), None)
      by_row = self.kind.divergence(outputs, taught, batch, teacher.temperature)
      losses["teacher_loss"] = teacher.weight * by_row * batch["is_real"]
    return Output(
      losses, outputs=None if context.training else self.kind.postprocess(outputs, batch)
    )

  def _planned(self, step: int) -> Planned:
    if step != _LONGEST_ROWS:
      return self._epochs.batch(step)
    rows = np.resize(self._train.rows.by_length, self.config.batch_size)
    return Planned(rows, np.ones(len(rows), bool), self.buckets[-1])

  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    planned = self._planned(step)
    batch = self._train.rows.batch(planned.rows[rows], planned.length)
    if self._row_weight:
      batch["mean_weight"] = np.full(len(rows), self._row_weight, np.float32)
    return batch | {"is_real": planned.is_real[rows], "keys": self.keys(max(step, 0), rows)}

  def eval_batch(self, rows: Int[np.ndarray, "B"]) -> Batch:
    chosen = self._scored.rows.by_length[rows]
    length = padded_lengths(self._scored.rows.lengths[chosen], self._scored_buckets).max()
    return self._scored.rows.batch(chosen, length) | {"is_real": np.ones(len(rows), bool)}

  def _in_order(self, outputs: Tree) -> Tree:
    return jax.tree.map(lambda x: x[np.argsort(self._scored.rows.by_length)], outputs)

  def score(self, outputs: Tree) -> Mapping[str, float]:
    examples, rows = self._scored.examples, self._scored.rows
    return {"examples": len(examples), **self.kind.score(examples, rows, self._in_order(outputs))}

  def caution(self, outputs: Tree) -> str | None:
    review = self.kind.review(self._scored.examples, self._scored.rows, self._in_order(outputs))
    return sameness(review.confusions)

  def for_test(self) -> "FineTuning | None":
    if self._test is None:
      return None
    task = copy.copy(self)
    task._scored, task.eval_rows = self._test, len(self._test.rows)
    return task

  def fingerprints(self) -> Mapping[str, str]:
    splits = {"data.path": self._train, "data.eval_path": self._dev, "data.test_path": self._test}
    hashes = {key: split.fingerprint if split else "no examples" for key, split in splits.items()}
    return {**super().fingerprints(), **hashes}

  def describe(self, batch: Batch) -> list[dict[str, Any]]:
    described = []
    for n in np.flatnonzero(batch["is_real"]):
      row = {name: values[n] for name, values in batch.items()}
      sequences = zip(np.atleast_2d(row["ids"]), np.atleast_2d(row["segment_ids"]), strict=True)
      pieces = [self.tokenizer.pieces(ids[real > 0]) for ids, real in sequences]
      if "entities" in row:
        slots = map(np.atleast_2d, (row["entities"], row["entity_positions"]))
        for sequence in zip(pieces, *slots, strict=True):
          self.name_entities(*sequence)
      texts = list(map(" ".join, pieces))
      described.append(
        {"text": texts if row["ids"].ndim > 1 else texts[0], **self.kind.target(row)}
      )
    return described


def is_worth_packing(config: Config, encoder: EncoderConfig, lengths: Int[np.ndarray, "N"]) -> bool:
  """Never with a user's own kind or attention, which may expect one sequence in a row."""
  data, size = config.data, config.batch_size
  if data.batching != "random" or data.buckets == 1 or len(lengths) < _LEAST_PACKED_BATCHES * size:
    return False
  own_code = config.task.kind, config.model.attention, config.model.attention_module
  if any(map(plugins.is_custom, own_code)):
    return False
  try:
    encoder.check_packing()
  except Error:
    return False
  longest = longest_in_random_batches(lengths, size)
  buckets = choose_lengths(longest, data.buckets, data.seq_len)
  padded = size * np.mean(encoder.flops_per_row(padded_lengths(longest, buckets)))
  rows = size * lengths.mean() / buckets[-1] + 1  # The last is partly empty.
  return bool(rows * encoder.flops_per_row(buckets[-1]) < _MOST_WORK_LEFT * padded)


def buckets_of(
  config: Config, trained: Int[np.ndarray, "N"], scored: Int[np.ndarray, "M"]
) -> tuple[list[int], list[int]]:
  """The lengths that batches are padded to in training, and in scoring, which goes by length."""
  most, limit = config.data.buckets, config.data.seq_len
  if config.data.batching == "by_length":
    shared = choose_lengths(np.concatenate([trained, scored]), most, limit)
    return shared, shared
  # Packed batches differ in their number of rows instead.
  longest = longest_in_random_batches(trained, config.batch_size)
  return (
    choose_lengths(longest, 1 if config.data.pack else most, limit),
    choose_lengths(scored, most, limit),
  )
