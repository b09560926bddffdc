"""Masked language modelling, with a class for each pair of segments."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plmx.checkpoints.saved_model import TEACHER
from plmx.config.defaults import Config
from plmx.data.pretraining.sampler import SamplerConfig
from plmx.models.heads import Head, LMOutput, PretrainingModel
from plmx.models.layers import RowKeys
from plmx.tasks.base import Batch, Context, Output, Parameters, Tree
from plmx.tasks.corpora import Corpora
from plmx.tasks.objectives.common import Extension, fit_batch_to_sample, score_words
from plmx.tasks.objectives.ernie import EntityDenoising
from plmx.tasks.teacher import Teacher, divergence, unpacked
from plmx.tasks.text import TextTask, tokens_of


class MaskedLM(TextTask):
  def __init__(self, config: Config) -> None:
    super().__init__(config)
    data = config.data
    self.extension = (
      EntityDenoising(config, self.knowledge) if self.knowledge else Extension(config)
    )
    self.recipe = SamplerConfig.of(data, self.extension.annotator)
    self.corpora = Corpora(config, self.given_tokenizer)
    check_pairs = data.check_pairs and config.task.pair_loss
    self._sampler, self._eval_sampler = self.corpora.samplers(
      self.recipe, config.seed, check_pairs, data.eval_mask_rate
    )
    self.use_tokenizer(self.corpora.tokenizer, self._sampler.layout)
    self.train_rows = self._sampler.rows_per_epoch
    self.eval_rows = min(self._eval_sampler.rows_per_epoch, data.eval_rows)
    fit_batch_to_sample(config, self.train_rows)
    self.extension.start(self._sampler, self._eval_sampler, self.eval_rows)
    self.largest_step = self.extension.ramps.growth_steps
    if self.teacher and self.teacher.model.head.kind != "masked_lm":
      raise self.teacher.refusal("which has no masked-LM head", "Choose a pretrained model.")
    encoder = self.encoder_config
    head = (
      self.recipe.num_predictions * encoder.hidden_size * (encoder.hidden_size + encoder.vocab_size)
    )
    self.flops_per_row = encoder.flops_per_row(data.seq_len) + 6.0 * head

  @property
  def module(self) -> PretrainingModel:
    return self.extension.network(self.encoder_config, self.head)

  @property
  def head(self) -> Head:
    return Head("masked_lm", tuple(self.recipe.pairs.label_names))

  def _inputs(self, batch: Batch, keys: RowKeys) -> tuple:
    positions = batch["target_positions"], batch["class_positions"]
    return tokens_of(batch), *positions, keys, *self.extension.inputs(batch)

  def init(self, key: PRNGKeyArray) -> Parameters:
    batch = self.batch(0, np.arange(1))
    return self.with_teacher(self.module.init(key, *self._inputs(batch, None))["params"])

  def rows_in(self, step: int) -> int:
    return self.extension.ramps.rows_in(step)

  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    return self.extension.batch(step, rows)

  def eval_batch(self, rows: Int[np.ndarray, "B"]) -> Batch:
    return self.extension.eval_batch(rows)

  def shared(self, step: int) -> Tree:
    return self.extension.shared(step)

  def eval_shared(self) -> Tree:
    return self.extension.shared(None)

  def weights(self, batch: Batch) -> Mapping[str, Float[Array, "B"]]:
    words = dict.fromkeys(("mlm_loss", "mlm_accuracy", "teacher_loss"), batch["is_target"].sum(1))
    pairs = {f"pair_recall_{name}": rows for name, rows in self._classes(batch).items()}
    return words | pairs | self.extension.weights(batch)

  def _classes(self, batch: Batch) -> dict[str, Any]:
    """Which rows belong to each class of pair."""
    names = self.recipe.pairs.label_names
    return {name: batch["pair_labels"] == label for label, name in enumerate(names)}

  def forward(self, params: Tree, batch: Batch, context: Context) -> Output:
    keys = batch["keys"] if context.training else None
    result: Any = self.module.apply({"params": params}, *self._inputs(batch, keys))
    loss, right = score_words(
      result.logits, batch["targets"], batch["is_target"], self.tokenizer.vocab_size
    )
    losses, metrics = {"mlm_loss": loss}, {"mlm_accuracy": right}
    if self.teacher and context.training:
      losses["teacher_loss"] = self._teacher_loss(self.teacher, result, batch, context)
    if result.pair_logits is not None:
      logits, labels = result.pair_logits, batch["pair_labels"]
      learned = losses if self.config.task.pair_loss else metrics
      learned["pair_loss"] = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
      metrics["pair_accuracy"] = is_right = logits.argmax(-1) == labels
      for name, rows in self._classes(batch).items():
        metrics |= {f"pair_share_{name}": rows, f"pair_recall_{name}": rows & is_right}
    more = self.extension.score(result, batch, context.shared)
    return Output({**losses, **more.losses}, {**metrics, **more.metrics})

  def _teacher_loss(
    self, teacher: Teacher, result: LMOutput, batch: Batch, context: Context
  ) -> Float[Array, "B"]:
    module = PretrainingModel(teacher.encoder_config(self.encoder_config), Head("masked_lm"))
    inputs = tokens_of(unpacked(batch)), batch["target_positions"], batch["class_positions"]
    taught: Any = module.apply({"params": context.frozen[TEACHER]}, *inputs)
    ours, theirs = (x.word_logits[..., : self.tokenizer.vocab_size] for x in (result, taught))
    by_target = divergence(ours, theirs, teacher.temperature)
    return teacher.weight * by_target.sum(1, where=batch["is_target"])

  def fingerprints(self) -> Mapping[str, str]:
    return {**super().fingerprints(), **self.corpora.fingerprints()}

  def describe(self, batch: Batch) -> list[dict[str, Any]]:
    described, names = [], self.recipe.pairs.label_names
    for row, is_target in enumerate(batch["is_target"]):
      pieces = self.tokenizer.pieces(batch["ids"][row][batch["segment_ids"][row] > 0])
      positions = batch["target_positions"][row][is_target].tolist()
      targets = self.tokenizer.pieces(batch["targets"][row][is_target])
      for position, target in zip(positions, targets, strict=True):
        pieces[position] = f"⟦{pieces[position]}→{target}⟧"
      self.extension.describe(pieces, {name: values[row] for name, values in batch.items()})
      pair = {"pair": names[batch["pair_labels"][row]]} if names else {}
      pair["documents"] = self.corpora.names_of(batch["corpus"][row], batch["documents"][row])
      described.append(
        {"text": " ".join(pieces), "tokens": len(pieces), "predicted": len(targets), **pair}
      )
    return described
