"""What the pretraining objectives share."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from plmx import log
from plmx.kernels.attention import NEVER
from plmx.kernels.vocabulary import word_losses
from plmx.models.layers import Logits

_SAMPLE_BATCH = 8  # Small enough for a large model to take a step on a CPU.


def fit_batch_to_sample(config: Any, most_rows: int) -> None:
  """Shrinks a batch that the built-in sample cannot fill."""
  if config.data.path is None and config.batch_size > most_rows:
    smaller = math.lcm(_SAMPLE_BATCH, config.mesh.data * config.mesh.fsdp)
    log.info(
      f"The sample has {most_rows} rows, so batch_size shrinks from {config.batch_size} "
      f"to {smaller}."
    )
    config.batch_size = smaller


def score_words(
  logits: Logits,
  targets: Int[Array, "B P"],
  is_target: Bool[Array, "B P"],
  vocab_size: int,
) -> tuple[Float[Array, "B"], Int[Array, "B"]]:
  """Each row's summed cross-entropy and its right answers. Spare ids are never predicted."""
  bias = jnp.where(jnp.arange(len(logits.bias)) < vocab_size, logits.bias, NEVER)
  losses, likeliest = word_losses(logits.unbiased, bias, targets)
  return losses.sum(1, where=is_target), ((likeliest == targets) & is_target).sum(1)
