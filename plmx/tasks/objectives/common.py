"""What the pretraining objectives share."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from plmx import log
from plmx.config.defaults import Config
from plmx.config.flat import to_plain
from plmx.data.pretraining.ramps import Ramps
from plmx.data.pretraining.sampler import Annotator, RowSource
from plmx.errors import Error
from plmx.kernels.attention import MASK_VALUE
from plmx.kernels.rowwise import word_losses
from plmx.models.heads import LMOutput, PretrainingModel
from plmx.models.layers import Logits
from plmx.tasks.base import Batch, Output, Tree

_SAMPLE_BATCH = 8  # Small enough for a large model to take a step on a CPU.


def fit_batch_to_sample(config: Config, most_rows: int) -> None:
  """Shrinks a batch that the built-in sample cannot fill."""
  if config.data.path is None and config.batch_size > most_rows:
    smaller = math.lcm(_SAMPLE_BATCH, config.mesh.data * config.mesh.fsdp)
    log.info(
      f"The sample has {most_rows} rows, so batch_size shrinks from {config.batch_size} "
      f"to {smaller}."
    )
    config.batch_size = smaller


def refuse_settings(config: Config, needed: Mapping[str, Any]) -> None:
  """That the objective would ignore, unless they have these values."""
  for key, value in needed.items():
    if config[key] != value:
      objective = to_plain(config.task.objective)
      raise Error(f"task.objective={objective} has no use for {key}. Set {key}={value}.")


def score_words(
  logits: Logits,
  targets: Int[Array, "B P"],
  is_target: Bool[Array, "B P"],
  vocab_size: int,
) -> tuple[Float[Array, "B"], Int[Array, "B"]]:
  """Each row's summed cross-entropy and its right answers. Spare ids are never predicted."""
  bias = jnp.where(jnp.arange(len(logits.bias)) < vocab_size, logits.bias, MASK_VALUE)
  losses, leads = word_losses(logits.unbiased, bias, targets)
  return losses.sum(1, where=is_target), (leads & is_target).sum(1)


class Extension:
  """What a method adds to masked language modelling. This one adds nothing."""

  network: type[PretrainingModel] = PretrainingModel
  annotator: Annotator | None = None

  def __init__(self, config: Config) -> None:
    self.config = config

  def start(self, train: RowSource, held_out: RowSource, eval_rows: int) -> None:
    """Once the samplers that the `annotator` serves have been made."""
    self.train, self.held_out, self.eval_rows = train, held_out, eval_rows
    self.ramps = Ramps.of(self.config)

  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    return self.train.rows(self.ramps.rows_before(step) + rows, self.ramps.mask_rate(step))

  def eval_batch(self, rows: Int[np.ndarray, "B"]) -> Batch:
    return self.held_out.rows(rows)

  def shared(self, step: int | None) -> Tree:
    """Of a step, or with None of the evaluation."""
    return None

  def inputs(self, batch: Batch) -> tuple:
    """Further arguments of the `network`."""
    return ()

  def weights(self, batch: Batch) -> dict[str, Float[Array, "B"]]:
    return {}

  def score(self, result: LMOutput, batch: Batch, shared: Tree) -> Output:
    return Output()

  def describe(self, pieces: list[str], row: Batch) -> None:
    """Writes what it has added to a row into the row's pieces."""
