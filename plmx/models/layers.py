"""The post-LayerNorm Transformer block that every encoder shares."""

import enum
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from plmx.kernels import mesh
from plmx.kernels.attention import Biases, add_biases
from plmx.kernels.dropout import AttentionDropout, dropout, fold_in
from plmx.kernels.positions import LearnedDistances, Sinusoids
from plmx.models.attention_forms import attention_function
from plmx.models.config import EncoderConfig
from plmx.models.row_forms import row_kernels

TokenKeys = UInt32[Array, "B L"] | None  # Dropout keys; None turns dropout off.


class Entities(NamedTuple):
  """A row's entities in slots, each on a token of its own."""

  vectors: Float[Array, "B E W"]
  positions: Int[Array, "B E"]  # 0 marks an empty slot, since that is the class token's place.


class Tokens(NamedTuple):
  """An encoder's input. JAX does not check indices, so the caller checks ids and length."""

  ids: Int[Array, "B L"]
  type_ids: Int[Array, "B L"]
  segment_ids: Int[Array, "B L"]  # Tokens see only their own segment; 0 is padding.
  position_ids: Int[Array, "B L"]
  entities: Entities | None = None
  packed_places: Int[Array, "B R"] | None = None  # See `plmx.data.packing`.


class Prefix(NamedTuple):
  """Keys and values that stand before a row's own, and that its first segment sees."""

  key: Float[Array, "B P D"]
  value: Float[Array, "B P D"]
  keys: TokenKeys


class Site(enum.IntEnum):
  """The places in a layer that drop out, each with a mask of its own."""

  PROBABILITIES = 0
  ATTENTION_OUTPUT = 1
  FEED_FORWARD_OUTPUT = 2
  ACTIVATION = 3
  ENTITIES = 4  # Their stream's sites are these again, under this one.
  PROMPTS = 5


def derive(keys: TokenKeys, index: int) -> TokenKeys:
  return None if keys is None else fold_in(keys, int(index))


class Product(NamedTuple):
  """A linear map's result before its bias is added, so that the next step can fuse the addition."""

  unbiased: Float[Array, "... F"]
  bias: Float[Array, "F"]

  def total(self) -> Float[Array, "... F"]:
    return self.unbiased + self.bias.astype(self.unbiased.dtype)


class Logits(Product):
  def total(self) -> Float[Array, "... V"]:
    return self.unbiased.astype(jnp.float32) + self.bias


class Linear(nn.Module):
  """Float32 weights, multiplied in the config's dtype."""

  config: EncoderConfig
  features: int
  use_bias: bool = True
  starts_at_zero: bool = False

  @nn.compact
  def __call__(self, x: Float[Array, "... D"]) -> Product:
    cfg = self.config
    init = nn.initializers.zeros if self.starts_at_zero else cfg.weight_init
    kernel = self.param("kernel", init, (x.shape[-1], self.features))
    bias = jnp.zeros(self.features)
    if self.use_bias:
      bias = self.param("bias", nn.initializers.zeros, (self.features,))
    return Product(x.astype(cfg.dtype) @ kernel.astype(cfg.dtype), bias)


def gelu(config: EncoderConfig, x: Product) -> Float[Array, "B L F"]:
  return row_kernels(config).bias_and_gelu(*x, config.has_tanh_gelu)


class Norm(nn.Module):
  """LayerNorm of `x`, or of the residual sum x + dropout(update)."""

  config: EncoderConfig

  @nn.compact
  def __call__(
    self, x: Float[Array, "B L D"], update: Product | None = None, keys: TokenKeys = None
  ) -> Float[Array, "B L D"]:
    cfg = self.config
    scale = self.param("scale", nn.initializers.ones, (x.shape[-1],))
    offset = self.param("bias", nn.initializers.zeros, (x.shape[-1],))
    if update is None:
      return row_kernels(cfg).layer_norm(x, scale, offset, cfg.norm_epsilon, cfg.dtype)
    add_and_norm = row_kernels(cfg).add_and_norm
    return add_and_norm(x, *update, scale, offset, keys, cfg.dropout, cfg.norm_epsilon)


class SelfAttention(nn.Module):
  """The attention sublayer. Query, key and value stay separate tensors, as LAMB's ratios need."""

  config: EncoderConfig

  @nn.compact
  def __call__(
    self,
    x: Float[Array, "B L D"],
    segments: Int[Array, "B L"],
    keys: TokenKeys,
    prefix: Prefix | None = None,
  ) -> Float[Array, "B L D"]:
    cfg = self.config
    heads = cfg.num_heads, cfg.head_size
    products = []
    for name in Biases._fields:
      # A copy costs nothing, and orders the sum of x's gradients so that each product adds its own.
      source, x = x, jnp.copy(x)
      products.append(Linear(cfg, cfg.hidden_size, name=name)(source))
    query, key, value = (each.unbiased.reshape(*x.shape[:2], *heads) for each in products)
    biases: Biases | None = Biases._make(each.bias.reshape(heads) for each in products)
    drop, key_segments, key_keys = None, segments, keys
    if prefix is not None:
      (query, key, value), biases = add_biases((query, key, value), biases), None
      key, value = (
        jnp.concatenate([before.reshape(*before.shape[:2], *own.shape[2:]), own], axis=1)
        for before, own in ((prefix.key, key), (prefix.value, value))
      )
      key_segments = jnp.pad(segments, ((0, 0), (prefix.key.shape[1], 0)), constant_values=1)
      if keys is not None and prefix.keys is not None:
        key_keys = jnp.concatenate([prefix.keys, keys], axis=1)
    if keys is not None and key_keys is not None and cfg.attention_dropout:
      by_query, by_key = (fold_in(own, int(Site.PROBABILITIES)) for own in (keys, key_keys))
      drop = AttentionDropout.from_keys(by_query, by_key, cfg.num_heads, cfg.attention_dropout)
    # Padding reads the first segment, as in the released models. Nothing reads padding.
    mixed = attention_function(cfg)(
      query,
      key,
      value,
      jnp.maximum(segments, 1),
      key_segments,
      self._relative(),
      drop,
      biases=biases,
    )
    update = Linear(cfg, cfg.hidden_size, name="output")(mixed.reshape(x.shape))
    return Norm(cfg, name="norm")(x, update, derive(keys, Site.ATTENTION_OUTPUT))

  def _relative(self) -> Sinusoids | LearnedDistances | None:
    cfg = self.config
    if cfg.positions.relative != "learned":
      return cfg.sinusoids
    shape = (2 * cfg.relative_clip + 1, cfg.head_size)
    return LearnedDistances(
      self.param("key_distances", cfg.weight_init, shape),
      self.param("value_distances", cfg.weight_init, shape),
    )


class FeedForward(nn.Module):
  config: EncoderConfig

  @nn.compact
  def __call__(self, x: Float[Array, "B L D"], keys: TokenKeys) -> Float[Array, "B L D"]:
    cfg = self.config
    hidden = gelu(cfg, Linear(cfg, cfg.mlp_size, name="up")(x))
    hidden = dropout(hidden, cfg.activation_dropout, derive(keys, Site.ACTIVATION))
    update = Linear(cfg, cfg.hidden_size, name="down")(hidden)
    return Norm(cfg, name="norm")(x, update, derive(keys, Site.FEED_FORWARD_OUTPUT))


class Layer(nn.Module):
  config: EncoderConfig

  @nn.compact
  def __call__(
    self,
    x: Float[Array, "B L D"],
    segments: Int[Array, "B L"],
    keys: TokenKeys,
    prefix: Prefix | None,
  ) -> Float[Array, "B L D"]:
    x = SelfAttention(self.config, name="attention")(mesh.shard_by_row(x), segments, keys, prefix)
    return FeedForward(self.config, name="feed_forward")(mesh.shard_by_row(x), keys)
