"""From the three inputs that transformers takes to those of a plmx encoder."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from plmx.data.tokenizer import Tokenizer
from plmx.models.config import EncoderConfig
from plmx.models.encoder import Tokens


class Inputs(NamedTuple):
  input_ids: Int[Array, "B L"]
  attention_mask: Int[Array, "B L"]  # 0 is padding, on either side.
  token_type_ids: Int[Array, "B L"]


def encoder_inputs(
  inputs: Inputs, config: EncoderConfig, tokenizer: Tokenizer
) -> tuple[Tokens, Int[Array, "B"]]:
  """The tokens, and where each row's class token is."""
  ids, mask, type_ids = inputs
  places = positions = jnp.zeros_like(ids) + jnp.arange(ids.shape[1])
  if config.position_offset:  # Such a table has a row for padding, just before the first token's.
    counts = (ids != tokenizer.special("pad")).astype(ids.dtype)
    positions = jnp.cumsum(counts, axis=1) * counts - 1
  class_token_is_first = tokenizer.layout(1).class_token_is_first
  class_positions = jnp.argmax(mask if class_token_is_first else mask * places, axis=1)
  return Tokens(ids, type_ids, mask, positions), class_positions
