"""The encoder of BERT (arXiv 1810.04805), NEZHA (1909.00204), ModernBERT (2412.13663), MPNet and
their baselines, and the loop over any encoder's layers.
"""

import functools
import itertools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from plmx.kernels import mesh
from plmx.kernels.dropout import dropout, fold_in
from plmx.kernels.positions import NUM_BUCKETS, sinusoid
from plmx.models.config import EncoderConfig
from plmx.models.layers import (
  AttentionInputs,
  Block,
  Linear,
  Norm,
  Prefix,
  PreNorm,
  RowKeys,
  Seeds,
  Tokens,
  beyond_attention,
  derive,
)

States = list[Float[Array, "B L D"]]  # The embeddings, then each layer's output.
_FEW_LAYERS = 4
_KERNEL = jax.tree_util.DictKey("kernel")


def with_remat(config: EncoderConfig, layer: type[nn.Module]) -> Any:
  return nn.remat(layer) if config.remat == "layers" else layer


def make_blocks(config: EncoderConfig) -> list[Block]:
  block = with_remat(config, Block)
  layer_slots = pkgutil.resolve_name(config.architecture.slots)
  return [block(config, slots) for slots in layer_slots(config)]


def choose_layer_loop(config: EncoderConfig) -> str:
  """A scan copies each layer's activations once more, so only the slowest compiler gets one."""
  if config.layer_loop != "auto":
    return config.layer_loop
  return "scan" if mesh.platform() == "tpu" and config.num_layers > _FEW_LAYERS else "unrolled"


def _run_like_layers(
  config: EncoderConfig, apply: Callable, x: Array, shared: Any, per_layer: list[tuple]
) -> States:
  """`per_layer` holds each layer's parameters and arguments. Only a scan stacks the parameters."""
  if config.layer_loop == "unrolled":
    states = [x]
    for own in per_layer:
      states.append(apply(states[-1], shared, *own))
    return states[1:]
  # The matrices in the type of the products, which halves what there is to stack.
  per_layer = jax.tree.map_with_path(
    lambda path, x: x.astype(config.dtype) if path[-1] == _KERNEL else x, per_layer
  )
  stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *per_layer)
  last, outputs = jax.lax.scan(lambda x, own: (apply(x, shared, *own),) * 2, x, stacked)
  return [*outputs[:-1], last]


def run_layers(
  config: EncoderConfig,
  layers: Sequence[nn.Module],
  x: Float[Array, "B L D"],
  shared: Any,
  per_layer: Sequence[tuple],
) -> States:
  """`x`, then each layer's output, from `layer(x, shared, *per_layer[n])`.

  Layers of one class with equal attributes are traced once, so a deep model compiles sooner.
  """
  states, pairs = [x], zip(layers, per_layer, strict=True)
  if config.layer_loop == "auto" or any(layer.is_initializing() for layer in layers):
    for layer, arguments in pairs:  # Plain Flax, hooks and all.
      states.append(layer(states[-1], shared, *arguments))
    return states

  @functools.cache
  def traced_once(template: nn.Module) -> Callable:
    def apply(x: Array, shared: Any, params: Any, arguments: tuple) -> Any:
      return template.apply({"params": params}, x, shared, *arguments)

    return jax.jit(apply)

  for template, like in itertools.groupby(pairs, key=lambda pair: pair[0].clone(name=None)):
    own = [(layer.variables["params"], arguments) for layer, arguments in like]
    states += _run_like_layers(config, traced_once(template), states[-1], shared, own)
  return states


class Embeddings(nn.Module):
  config: EncoderConfig

  def setup(self) -> None:
    cfg, init, width = self.config, self.config.weight_init, self.config.embedding_width
    self.token_embeddings = self.param("words", init, (cfg.vocab_size, width))
    if cfg.reads_types:
      self.type_embeddings = self.param("types", init, (cfg.num_token_types, width))
    if cfg.positions.absolute == "learned":
      self.position_embeddings = self.param("positions", init, (cfg.max_positions, width))
    self.norm = Norm(cfg)
    self.projection = Linear(cfg, cfg.hidden_size)

  def __call__(
    self, tokens: Tokens, seeds: Seeds, first_embeddings: Float[Array, "P D"] | None
  ) -> Float[Array, "B L D"]:
    cfg = self.config
    x = jnp.asarray(self.token_embeddings)[tokens.ids]
    if first_embeddings is not None:
      first = jnp.broadcast_to(first_embeddings, (len(x), *first_embeddings.shape))
      x = jnp.concatenate([first, x[:, len(first_embeddings) :]], axis=1)
    # Selects, because a gather's gradient would make every token contend for the same two rows.
    for index, row in enumerate(self.type_embeddings if cfg.reads_types else ()):
      x += jnp.where(tokens.type_ids[..., None] == index, row, 0)
    if cfg.positions.absolute == "learned":
      x += jnp.asarray(self.position_embeddings)[tokens.position_ids + cfg.position_offset]
    elif cfg.positions.absolute == "sinusoid":
      # Scaled as in the original Transformer, or the sinusoids would drown the tokens.
      table = jnp.asarray(sinusoid(np.arange(x.shape[1] + cfg.prompt_length), x.shape[-1]))
      x = x * x.shape[-1] ** 0.5 + table[tokens.position_ids]
    x = dropout(self.norm(x), cfg.dropout, beyond_attention(cfg, seeds))
    return x if cfg.embedding_width == cfg.hidden_size else self.projection(x).total()


class Packing:
  """Moves short sequences into shared rows before the layers, and back after them.

  Each keeps its positions and its dropout seeds, and gets a segment of its own. So nothing outside
  the encoder can tell, except that the states of padding are 0. Tokens move only within their
  device's rows, which is the first axis of the indices.
  """

  def __init__(self, places: Int[Array, "B R"], segment_ids: Int[Array, "B L"]) -> None:
    count, self._length = segment_ids.shape
    self._shards = mesh.row_shards()
    capacity = places.shape[1] * self._length
    is_real = segment_ids > 0
    starts = places.argmax(1) * self._length + places.max(1) - 1
    to = jnp.where(is_real, starts[:, None] + is_real.cumsum(1) - 1, capacity)
    self._to = to.reshape(self._shards, -1)
    own = jnp.arange(self._to.shape[1])
    invert = jax.vmap(lambda to: jnp.full(capacity, len(own)).at[to].set(own, mode="drop"))
    self._from = invert(self._to)
    self._numbers = jnp.broadcast_to(jnp.arange(1, count + 1)[:, None], segment_ids.shape)

  def _move(self, x: Shaped[Array, "B L ..."], sources: Int[Array, "S N"]) -> Array:
    flat = x.reshape(self._shards, -1, *x.shape[2:])
    moved = jax.vmap(lambda x, at: x.at[at].get(mode="fill", fill_value=0))(flat, sources)
    return mesh.shard_by_row(moved.reshape(-1, self._length, *x.shape[2:]))

  def pack(self, tokens: Tokens, seeds: Seeds) -> tuple[Tokens, Seeds]:
    tokens = tokens._replace(segment_ids=self._numbers, packed_places=None)
    return jax.tree.map(lambda x: self._move(x, self._from), (tokens, seeds))

  def unpack(self, states: Float[Array, "R L D"]) -> Float[Array, "B L D"]:
    return self._move(states, self._to)


class Transformer(nn.Module):
  config: EncoderConfig

  def setup(self) -> None:
    self.embeddings = Embeddings(self.config)
    self.layer = self.make_layers()
    self.final_norm = Norm(self.config)  # Only pre-norm layers leave it work, and so weights.
    if self.config.positions.relative == "bucketed":  # One table serves all layers.
      shape = NUM_BUCKETS, self.config.num_heads
      self.distance_biases = self.param("distance_biases", self.config.weight_init, shape)

  @nn.nowrap
  def make_layers(self) -> Sequence[nn.Module]:
    return make_blocks(self.config)

  def __call__(
    self,
    tokens: Tokens,
    row_keys: RowKeys = None,
    first_embeddings: Float[Array, "P D"] | None = None,
    prefixes: Sequence[Prefix | None] | None = None,
  ) -> States:
    """`first_embeddings` replace those of the first tokens. `prefixes` has one for each layer."""
    seeds = None if row_keys is None else fold_in(row_keys[:, None], tokens.position_ids)
    packing = None
    if tokens.packed_places is not None:
      packing = Packing(tokens.packed_places, tokens.segment_ids)
      tokens, seeds = packing.pack(tokens, seeds)
    x = self.embeddings(tokens, derive(seeds, 0), first_embeddings)
    prefixes = prefixes or [None] * len(self.layer)
    per_layer = [(derive(seeds, n), prefix) for n, prefix in enumerate(prefixes, start=1)]
    states = self.apply_layers(x, tokens, per_layer)
    if issubclass(self.layer[-1].slots.residual, PreNorm):
      states[-1] = self.final_norm(states[-1])
    return [packing.unpack(x) for x in states] if packing else states

  def apply_layers(
    self, x: Float[Array, "B L D"], tokens: Tokens, per_layer: Sequence[tuple]
  ) -> States:
    """Runs as many layers as `per_layer` has arguments for."""
    inputs = self.attention_inputs(tokens)
    return run_layers(self.config, self.layer[: len(per_layer)], x, inputs, per_layer)

  def attention_inputs(self, tokens: Tokens) -> AttentionInputs:
    has_biases = self.config.positions.relative == "bucketed"
    biases = self.distance_biases if has_biases else None
    return AttentionInputs(tokens.segment_ids, tokens.position_ids, biases)
