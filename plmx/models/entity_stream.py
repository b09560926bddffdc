"""ERNIE's aggregator (arXiv 1905.07129): a narrow stream of entities that joins the feed-forward.

The authors' code has a slot for every token. Empty slots never reach an output, so here a row has
only as many as it needs, and a first one on the class token, through which that reads the others.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from plmx.kernels import mesh
from plmx.kernels.dropout import dropout
from plmx.models.config import EncoderConfig
from plmx.models.layers import (
  Linear,
  Norm,
  Prefix,
  Product,
  SelfAttention,
  Site,
  TokenKeys,
  Tokens,
  derive,
  gelu,
)


class Stream(NamedTuple):
  states: Float[Array, "B S W"]
  positions: Int[Array, "B S"]
  is_filled: Bool[Array, "B S"]


def _own_config(config: EncoderConfig) -> EncoderConfig:
  """Entities have no order, and are too few to repay a fused kernel."""
  assert config.entities
  sizes = {"hidden_size": config.entities.width, "num_heads": config.entities.num_heads}
  plain = {
    "encoder": "bert",
    "attention": "xla",
    "row_kernels": "xla",
    "entities": None,
    "prompts": None,
  }
  return dataclasses.replace(config, **sizes, **plain)  # type: ignore[arg-type]


def new_stream(tokens: Tokens, config: EncoderConfig) -> Stream:
  first = jnp.zeros_like(tokens.ids[:, :1])
  states = jnp.zeros((*first.shape, _own_config(config).hidden_size), config.dtype)
  stream = Stream(states, first, first == 0)
  if tokens.entities is None:
    return stream
  vectors, positions = tokens.entities
  given = jnp.where(positions[..., None] > 0, vectors, 0).astype(config.dtype)
  pairs = zip(stream, (given, positions, positions > 0), strict=True)
  return Stream(*(jnp.concatenate(pair, axis=1) for pair in pairs))


class Fusion(nn.Module):
  """BERT's feed-forward sublayer, whose hidden layer also reads and writes the entities."""

  config: EncoderConfig

  @nn.compact
  def __call__(
    self, x: Float[Array, "B L D"], stream: Stream, keys: TokenKeys, slot_keys: TokenKeys
  ) -> tuple[Float[Array, "B L D"], Float[Array, "B S W"]]:
    cfg, own = self.config, _own_config(self.config)
    assert cfg.entities
    # A product spreads the slots over the tokens, since a scatter is slow on accelerators.
    is_here = jnp.arange(x.shape[1])[:, None] == stream.positions[:, None]
    spread = (is_here & stream.is_filled[:, None]).astype(cfg.dtype) @ stream.states
    words = Linear(cfg, cfg.mlp_size, name="up")(x)
    entities = Linear(cfg, cfg.mlp_size, starts_at_zero=cfg.entities.zero_start, name="entity_up")(
      spread
    )
    hidden = gelu(cfg, Product(words.unbiased + entities.unbiased, words.bias + entities.bias))
    hidden = dropout(hidden, cfg.activation_dropout, derive(keys, Site.ACTIVATION))
    update = Linear(cfg, cfg.hidden_size, name="down")(hidden)
    x = Norm(cfg, name="norm")(x, update, derive(keys, Site.FEED_FORWARD_OUTPUT))
    at_slots = jnp.take_along_axis(hidden, stream.positions[..., None], axis=1, mode="clip")
    update = Linear(own, own.hidden_size, name="entity_down")(at_slots)
    slot_keys = derive(slot_keys, Site.FEED_FORWARD_OUTPUT)
    return x, Norm(own, name="entity_norm")(stream.states, update, slot_keys)


class FusingLayer(nn.Module):
  config: EncoderConfig
  entities_attend: bool

  @nn.compact
  def __call__(
    self,
    x: Float[Array, "B L D"],
    segments: Int[Array, "B L"],
    keys: TokenKeys,
    prefix: Prefix | None,
    stream: Stream,
  ) -> tuple[Float[Array, "B L D"], Stream]:
    x = SelfAttention(self.config, name="attention")(mesh.shard_by_row(x), segments, keys, prefix)
    slot_keys = derive(keys, Site.ENTITIES)
    if slot_keys is not None:  # By position, so that a mask does not depend on the slot.
      slot_keys = jnp.take_along_axis(slot_keys, stream.positions, axis=1)
    if self.entities_attend:
      attention = SelfAttention(_own_config(self.config), name="entity_attention")
      filled = stream.is_filled.astype(jnp.int32)
      stream = stream._replace(states=attention(stream.states, filled, slot_keys))
    fusion = Fusion(self.config, name="feed_forward")
    x, states = fusion(mesh.shard_by_row(x), stream, keys, slot_keys)
    return x, stream._replace(states=states)
