"""How a fine-tuning run keeps padding down. None of it changes a loss."""

from typing import Any

import numpy as np
from jaxtyping import Int

from plmx import plugins
from plmx.data.buckets import choose_lengths, longest_in_random_batches, padded_lengths
from plmx.errors import Error
from plmx.models.config import EncoderConfig

_LEAST_PACKED_BATCHES = 50  # Of an epoch. Fewer do not repay compiling for each number of rows.
_MOST_WORK_LEFT = 0.75


def is_worth_packing(config: Any, encoder: EncoderConfig, lengths: Int[np.ndarray, "N"]) -> bool:
  """Never with a user's own kind or attention function, which may expect one sequence in a row."""
  data, size = config.data, config.batch_size
  if data.batching != "random" or data.buckets == 1 or len(lengths) < _LEAST_PACKED_BATCHES * size:
    return False
  if plugins.is_custom(config.task.kind) or plugins.is_custom(config.model.attention):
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
  config: Any, trained: Int[np.ndarray, "N"], scored: Int[np.ndarray, "M"]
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
