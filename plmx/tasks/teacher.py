"""Distillation (arXiv 1503.02531): a frozen model whose outputs the one in training learns too."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plmx.checkpoints.saved_model import TEACHER, SavedModel
from plmx.config.defaults import Config
from plmx.data.packing import PLACES
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.interop.sources import open_to_run
from plmx.models.config import EncoderConfig
from plmx.tasks.base import Batch, Tree


def divergence(
  logits: Float[Array, "*N C"], taught: Float[Array, "*N C"], temperature: float
) -> Float[Array, "*N"]:
  """KL(teacher, student). The factor keeps its gradient as large at any temperature."""
  ours, theirs = (jax.nn.log_softmax(x / temperature) for x in (logits, taught))
  return (jnp.exp(theirs) * (theirs - ours)).sum(-1) * temperature**2


def binary_divergence(
  logits: Float[Array, "B C"], taught: Float[Array, "B C"], temperature: float
) -> Float[Array, "B"]:
  """Its mean over C choices between yes and no, each given as the logit of yes."""
  ours, theirs = (jnp.stack([x, jnp.zeros_like(x)], -1) for x in (logits, taught))
  return divergence(ours, theirs, temperature).mean(1)


@dataclasses.dataclass(frozen=True)
class Teacher:
  """It reads the student's rows, without dropout. Its weights are among a run's frozen ones."""

  model: SavedModel
  weight: float
  temperature: float

  @classmethod
  def of(cls, config: Config) -> "Teacher | None":
    if not (source := config.task.get("teacher")):
      return None
    return cls(open_to_run(source), config.task.teacher_weight, config.task.teacher_temperature)

  def refusal(self, reason: str, way_out: str) -> Error:
    return Error(f"task.teacher is {self.model.source}, {reason}. {way_out}")

  def check(self, tokenizer: Tokenizer, seq_len: int, num_types: int) -> None:
    """That it can read the student's rows."""
    own = self.model.config
    if tokenizer.ids_fingerprint != self.model.tokenizer.ids_fingerprint:
      raise self.refusal(
        f"whose vocabulary is not that of {tokenizer.source}",
        "Start the student from a model with the teacher's vocabulary, or unset init_from.",
      )
    if seq_len > (own.max_length or seq_len):
      raise self.refusal(f"which reads up to {own.max_length} tokens", "Lower data.seq_len.")
    if own.reads_types and own.num_token_types < num_types:
      raise self.refusal("which has too few token types for these rows", "Choose another.")
    if own.entities:
      raise self.refusal("which reads entities", "Choose a teacher that reads only text.")

  def encoder_config(self, student: EncoderConfig) -> EncoderConfig:
    arithmetic = {"dtype": student.dtype, "layer_loop": student.layer_loop}
    return dataclasses.replace(self.model.config, **arithmetic)  # type: ignore[arg-type]

  def frozen(self) -> Tree:
    return {TEACHER: self.model.params}

  def frozen_shapes(self) -> Tree:
    """For a task's `init`, which is compiled, and so must not hold the weights."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.frozen())


def unpacked(batch: Batch) -> dict[str, Any]:
  """Not every teacher could take packed rows."""
  return {name: rows for name, rows in batch.items() if name != PLACES}
