"""What sits on top of an encoder."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from plmx.kernels.mesh import shard_by_row
from plmx.models.config import EncoderConfig
from plmx.models.encoder import Encoder, Tokens
from plmx.models.layers import Linear, Logits, Norm, gelu


def pick(states: Float[Array, "B L D"], positions: Int[Array, "B P"]) -> Float[Array, "B P D"]:
  return shard_by_row(jnp.take_along_axis(states, positions[..., None], axis=1, mode="clip"))


def class_states(
  states: Float[Array, "B L D"], class_positions: Int[Array, "B"]
) -> Float[Array, "B D"]:
  return pick(states, class_positions[:, None])[:, 0]


class MaskedLMHead(nn.Module):
  """Logits over the vocabulary. The matrix is the word table; the bias is its own."""

  config: EncoderConfig

  @nn.compact
  def __call__(self, x: Float[Array, "B P D"], words: Float[Array, "V D"]) -> Logits:
    cfg = self.config
    x = Norm(cfg, name="norm")(gelu(cfg, Linear(cfg, cfg.hidden_size, name="transform")(x)))
    bias = self.param("bias", nn.initializers.zeros, (cfg.vocab_size,))
    return Logits(shard_by_row(x @ words.astype(cfg.dtype).T), bias)


class EntityHead(nn.Module):
  """From a token's state to a point among the entity vectors."""

  config: EncoderConfig
  width: int

  @nn.compact
  def __call__(self, x: Float[Array, "B E D"]) -> Float[Array, "B E W"]:
    cfg = self.config
    x = gelu(cfg, Linear(cfg, self.width, name="transform")(x))
    return Norm(cfg, name="norm")(x).astype(jnp.float32)


class PretrainingOutput(NamedTuple):
  states: Float[Array, "B L D"]
  words: Logits
  pooled: Float[Array, "B D"] | None
  pair_logits: Float[Array, "B C"] | None
  entity_points: Float[Array, "B E W"] | None

  @property
  def word_logits(self) -> Float[Array, "B P V"]:
    return self.words.total()


class PretrainingModel(nn.Module):
  """An encoder with the masked-LM head and, given pair classes, the pooler and the pair head."""

  config: EncoderConfig
  num_pair_classes: int

  @nn.compact
  def __call__(
    self,
    tokens: Tokens,
    target_positions: Int[Array, "B P"],
    class_positions: Int[Array, "B"],
    row_keys: UInt32[Array, "B"] | None = None,
    mention_positions: Int[Array, "B E"] | None = None,
  ) -> PretrainingOutput:
    cfg = self.config
    encoder = Encoder(cfg, name="encoder")
    states = encoder(tokens, row_keys)[-1]
    head = MaskedLMHead(cfg, name="mlm_head")
    words = head(pick(states, target_positions), encoder.embeddings.words)
    points = None
    if cfg.entities and mention_positions is not None:
      points = EntityHead(cfg, cfg.entities.width, name="entity_head")(
        pick(states, mention_positions)
      )
    if not self.num_pair_classes:
      return PretrainingOutput(states, words, None, None, points)
    summary = class_states(states, class_positions)
    pooled = jnp.tanh(Linear(cfg, cfg.hidden_size, name="pooler")(summary).total())
    pair_logits = Linear(cfg, self.num_pair_classes, name="pair_head")(pooled).total()
    return PretrainingOutput(states, words, pooled, pair_logits.astype(jnp.float32), points)
