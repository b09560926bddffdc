"""The Transformer block that every encoder shares, with slots for its attention, MLP and norms.

A sublayer is a module that takes the config, and returns its last linear map's `Product`. The
residual sum, its dropout and the norm belong to `PostNorm` or `PreNorm`, which wrap it.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from plmx.kernels import mesh
from plmx.kernels.attention import Biases, add_biases, attention_weights, visible_keys
from plmx.kernels.dropout import AttentionDropout, dropout, fold_in
from plmx.kernels.positions import DistanceBiases, LearnedDistances, Relative, rotary_turns, rotated
from plmx.models import own_modules
from plmx.models.backends import attention_function, row_kernels
from plmx.models.config import EncoderConfig

# Dropout's randomness: a key for each row, and from it a seed for each token. None turns it off.
RowKeys = UInt32[Array, "B"] | None
Seeds = UInt32[Array, "B _"] | None
INSIDE, MAPS = "intermediates", "maps"  # Where an attention leaves its weights, if it is asked.
INPUTS, OUTPUTS = 0, 1  # The axes of a linear map's matrix.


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


class AttentionInputs(NamedTuple):
  """What the attention of every layer gets beside the states."""

  segment_ids: Int[Array, "B L"]
  position_ids: Int[Array, "B L"]
  distances: Float[Array, "R _"] | None = None  # A learned table that all layers share.


class Prefix(NamedTuple):
  """Keys and values that stand before a row's own, and that its first segment sees."""

  key: Float[Array, "B P D"]
  value: Float[Array, "B P D"]
  seeds: Seeds


class Site(enum.IntEnum):
  """The places in a layer that drop out, each with a mask of its own."""

  PROBABILITIES = 0
  ATTENTION_OUTPUT = 1
  FEED_FORWARD_OUTPUT = 2
  ACTIVATION = 3
  ENTITIES = 4  # Their stream's sites are these again, under this one.
  PROMPTS = 5
  CONVOLUTION = 6


def derive(seeds: Seeds, index: int) -> Seeds:
  return None if seeds is None else fold_in(seeds, int(index))


def attention_dropout(
  config: EncoderConfig, query_seeds: Seeds, key_seeds: Seeds
) -> AttentionDropout | None:
  if query_seeds is None or key_seeds is None or not config.attention_dropout:
    return None
  by_query = fold_in(query_seeds, int(Site.PROBABILITIES))
  by_key = fold_in(key_seeds, int(Site.PROBABILITIES))
  return AttentionDropout.from_seeds(by_query, by_key, config.num_heads, config.attention_dropout)


class Product(NamedTuple):
  """A linear map's result before its bias is added, so that the next step can fuse the addition."""

  unbiased: Float[Array, "... F"]
  bias: Float[Array, "F"]
  residual: Float[Array, "... F"] | None = None  # A sublayer's copy of its input, if it made one.

  def total(self) -> Float[Array, "... F"]:
    return self.unbiased + self.bias.astype(self.unbiased.dtype)


class Logits(Product):
  def total(self) -> Float[Array, "... V"]:
    return self.unbiased.astype(jnp.float32) + self.bias


def multiply(x: Float[Array, "... D"], matrix: Float[Array, "D F"]) -> Float[Array, "... F"]:
  """With the tokens along one axis. With two, a CPU copies the gradient to transpose it."""
  return (x.reshape(-1, len(matrix)) @ matrix).reshape(*x.shape[:-1], matrix.shape[1])


class Linear(nn.Module):
  """Float32 weights, multiplied in the config's dtype."""

  config: EncoderConfig
  features: int
  use_bias: bool = True
  kernel_init: nn.initializers.Initializer | None = None  # If not the config's usual one.
  tensor_axis: int | None = None  # INPUTS or OUTPUTS: the axis that `mesh.tensor` may split.

  @nn.compact
  def __call__(self, x: Float[Array, "... D"]) -> Product:
    cfg = self.config
    kernel = self.param("kernel", self.kernel_init or cfg.weight_init, (x.shape[-1], self.features))
    bias = jnp.zeros(self.features)
    if self.use_bias:
      bias = self.param("bias", nn.initializers.zeros, (self.features,))
    return Product(multiply(x.astype(cfg.dtype), kernel.astype(cfg.dtype)), bias)


def linear_in(config: EncoderConfig, features: int, name: str) -> Linear:
  """A sublayer's first map."""
  return Linear(config, features, config.block.biases, tensor_axis=OUTPUTS, name=name)


def linear_out(config: EncoderConfig, name: str) -> Linear:
  """A sublayer's last map, which writes to the residual stream."""
  width, has_bias = config.hidden_size, config.block.biases
  return Linear(config, width, has_bias, config.residual_init, INPUTS, name=name)


def gelu(config: EncoderConfig, x: Product, gate: Product | None = None) -> Float[Array, "B L F"]:
  times = gate and (gate.unbiased, gate.bias)
  return row_kernels(config).bias_and_gelu(x.unbiased, x.bias, config.has_tanh_gelu, times)


class Norm(nn.Module):
  """LayerNorm of `x`, or of the residual sum x + dropout(update)."""

  config: EncoderConfig

  @nn.compact
  def _own(self, x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
    return own_modules.apply(self.config, "norm_module", x)

  @nn.compact
  def _weights(self, width: int) -> tuple[Float[Array, "D"], Float[Array, "D"]]:
    scale = self.param("scale", nn.initializers.ones, (width,))
    if not self.config.block.biases:
      return scale, jnp.zeros(width)
    return scale, self.param("bias", nn.initializers.zeros, (width,))

  def __call__(
    self, x: Float[Array, "B L D"], update: Product | None = None, seeds: Seeds = None
  ) -> Float[Array, "B L D"]:
    if self.config.norm_module:
      return self._own(
        x if update is None else x + dropout(update.total(), self.config.dropout, seeds)
      )
    cfg, kernels, weights = self.config, row_kernels(self.config), self._weights(x.shape[-1])
    if update is None:
      return kernels.layer_norm(x, *weights, cfg.norm_epsilon, cfg.dtype)
    return kernels.add_and_norm(
      x, update.unbiased, update.bias, *weights, seeds, cfg.dropout, cfg.norm_epsilon
    )

  def beside_input(
    self, x: Float[Array, "B L D"]
  ) -> tuple[Float[Array, "B L D"], Float[Array, "B L D"]]:
    """The norm of `x`, and the `x` to which a residual sum should add."""
    cfg = self.config
    if cfg.norm_module:
      return self._own(x), x
    return row_kernels(cfg).pre_norm(x, *self._weights(x.shape[-1]), cfg.norm_epsilon)


class SelfAttention(nn.Module):
  """Query, key and value stay separate tensors, as LAMB's ratios need."""

  config: EncoderConfig
  window: int | None = None  # How far a token sees on either side.

  @nn.compact
  def __call__(
    self, x: Float[Array, "B L D"], inputs: AttentionInputs, seeds: Seeds, prefix: Prefix | None
  ) -> Product:
    cfg = self.config
    heads = cfg.num_heads, cfg.head_size
    products = []
    for name in Biases._fields:
      # A copy costs nothing, and orders the sum of x's gradients so that each product adds its own.
      source, x = x, jnp.copy(x)
      products.append(linear_in(cfg, cfg.hidden_size, name)(source))
    vectors = [each.unbiased.reshape(*x.shape[:2], *heads) for each in products]
    biases: Biases | None = Biases._make(each.bias.reshape(heads) for each in products)
    if cfg.positions.rotary:
      base = cfg.block.rotary_base if self.window is None else cfg.block.window_rotary_base
      *turned, value = add_biases(vectors, biases)
      turns = rotary_turns(x.shape[1] + cfg.prompt_length, cfg.head_size, base)
      vectors, biases = [*(rotated(v, inputs.position_ids, turns) for v in turned), value], None
    mixed = self.attend(vectors, biases, self._relative(inputs), inputs, seeds, prefix)
    return linear_out(cfg, "output")(mixed.reshape(x.shape))._replace(residual=x)

  def attend(
    self,
    vectors: Sequence[Float[Array, "B L H K"]],
    biases: Biases | None,
    relative: Relative,
    inputs: AttentionInputs,
    seeds: Seeds,
    prefix: Prefix | None,
  ) -> Float[Array, "B L H K"]:
    """`vectors` are the queries, keys and values, to which the `biases` are still to be added."""
    query, key, value = vectors
    key_segments, key_seeds = inputs.segment_ids, seeds
    if prefix is not None:
      query, key, value = add_biases(vectors, biases)
      biases = None
      shape = (*prefix.key.shape[:2], *key.shape[2:])
      key = jnp.concatenate([prefix.key.reshape(shape), key], axis=1)
      value = jnp.concatenate([prefix.value.reshape(shape), value], axis=1)
      key_segments = jnp.pad(key_segments, ((0, 0), (shape[1], 0)), constant_values=1)
      if seeds is not None and prefix.seeds is not None:
        key_seeds = jnp.concatenate([prefix.seeds, seeds], axis=1)
    drop = attention_dropout(self.config, seeds, key_seeds)
    # Padding reads the first segment, as in the released models. Nothing reads padding.
    segments = jnp.maximum(inputs.segment_ids, 1), key_segments
    options = {} if self.window is None else {"window": self.window}
    if self.is_mutable_collection(INSIDE):
      asking, asked, _ = add_biases((query, key, value), biases)
      weights = attention_weights(asking, asked, *segments, relative, window=self.window)
      self.sow(INSIDE, MAPS, weights)
    attend = attention_function(self.config)
    return attend(query, key, value, *segments, relative, drop, biases=biases, **options)

  def _relative(self, inputs: AttentionInputs) -> Relative:
    cfg = self.config
    if cfg.positions.relative != "learned":
      return cfg.sinusoids if inputs.distances is None else DistanceBiases(inputs.distances)
    shape = (2 * cfg.relative_clip + 1, cfg.head_size)
    return LearnedDistances(
      self.param("key_distances", cfg.weight_init, shape),
      self.param("value_distances", cfg.weight_init, shape),
    )


def activate(
  config: EncoderConfig, x: Float[Array, "B L D"], up: Product, seeds: Seeds
) -> Float[Array, "B L F"]:
  """An MLP's hidden layer, from its input and first map. Any gate joins the calling module."""
  gate = linear_in(config, config.mlp_size, "gate")(x) if config.block.mlp == "gated" else None
  return dropout(gelu(config, up, gate), config.activation_dropout, derive(seeds, Site.ACTIVATION))


class MLP(nn.Module):
  config: EncoderConfig

  @nn.compact
  def __call__(self, x: Float[Array, "B L D"], seeds: Seeds) -> Product:
    cfg = self.config
    return linear_out(cfg, "down")(activate(cfg, x, linear_in(cfg, cfg.mlp_size, "up")(x), seeds))


class OwnAttention(SelfAttention):
  @nn.compact
  def __call__(
    self, x: Float[Array, "B L D"], inputs: AttentionInputs, seeds: Seeds, prefix: Prefix | None
  ) -> Product:
    visible = visible_keys(jnp.maximum(inputs.segment_ids, 1), inputs.segment_ids, self.window)
    mixed = own_modules.apply(self.config, "attention_module", x, visible, inputs.position_ids)
    return Product(mixed, jnp.zeros(x.shape[-1]))


class OwnMLP(MLP):
  @nn.compact
  def __call__(self, x: Float[Array, "B L D"], seeds: Seeds) -> Product:
    return Product(own_modules.apply(self.config, "mlp_module", x), jnp.zeros(x.shape[-1]))


Sublayer = Callable[[EncoderConfig], nn.Module]


class Residual(nn.Module):
  """A sublayer and its norm, whose weights lie side by side. `seeds` are for the update."""

  config: EncoderConfig
  make_sublayer: Sublayer

  def setup(self) -> None:
    self.sublayer = self.make_sublayer(self.config)
    nn.share_scope(self, self.sublayer)
    self.norm = Norm(self.config)


class PostNorm(Residual):
  def __call__(self, x: Float[Array, "B L D"], seeds: Seeds, *inputs: Any) -> Float[Array, "B L D"]:
    update = self.sublayer(x, *inputs)
    return self.norm(x if update.residual is None else update.residual, update, seeds)


class PreNorm(Residual):
  def __call__(self, x: Float[Array, "B L D"], seeds: Seeds, *inputs: Any) -> Float[Array, "B L D"]:
    normed, x = self.norm.beside_input(x)
    return x + dropout(self.sublayer(normed, *inputs).total(), self.config.dropout, seeds)


class Unnormed(Residual):
  """Stands for `PreNorm` where the input has just been normalised."""

  def __call__(self, x: Float[Array, "B L D"], seeds: Seeds, *inputs: Any) -> Float[Array, "B L D"]:
    return x + dropout(self.sublayer(x, *inputs).total(), self.config.dropout, seeds)


class Slots(NamedTuple):
  """What one layer is made of. Layers with equal slots are traced once, and may be scanned."""

  attention: Sublayer = SelfAttention
  mlp: Sublayer = MLP
  residual: type[Residual] = PostNorm
  attention_residual: type[Residual] | None = None  # If it differs from the MLP's.

  def make_attention(self, config: EncoderConfig) -> Residual:
    return (self.attention_residual or self.residual)(config, self.attention)


def block_slots(config: EncoderConfig) -> list[Slots]:
  """As the `BlockConfig` describes them."""
  is_pre_norm = config.block.norm == "pre"
  attention = OwnAttention if config.attention_module else SelfAttention
  mlp = OwnMLP if config.mlp_module else MLP
  by_window = {w: functools.partial(attention, window=w) for w in config.windows}
  slots = [Slots(by_window[w], mlp, PreNorm if is_pre_norm else PostNorm) for w in config.windows]
  if is_pre_norm:  # The embeddings end in a norm.
    slots[0] = slots[0]._replace(attention_residual=Unnormed)
  return slots


def beyond_attention(config: EncoderConfig, seeds: Seeds) -> Seeds:
  """The seeds for dropout on the embeddings or after an MLP, if the encoder has any there."""
  return seeds if config.architecture.drops_out_everywhere else None


class Block(nn.Module):
  """`inputs`, which all layers share, and `prefix`, which is this one's, go to its attention."""

  config: EncoderConfig
  slots: Slots

  def setup(self) -> None:
    self.attention = self.slots.make_attention(self.config)
    self.feed_forward = self.slots.residual(self.config, self.slots.mlp)

  def __call__(
    self, x: Float[Array, "B L D"], inputs: Any, seeds: Seeds, prefix: Any
  ) -> Float[Array, "B L D"]:
    output_seeds = derive(seeds, Site.ATTENTION_OUTPUT)
    x = self.attention(mesh.shard_by_row(x), output_seeds, inputs, seeds, prefix)
    output_seeds = derive(beyond_attention(self.config, seeds), Site.FEED_FORWARD_OUTPUT)
    return self.feed_forward(mesh.shard_by_row(x), output_seeds, seeds)
