"""XLNet's encoder (arXiv 1906.08237): Transformer-XL with a second stream that makes predictions.

Both streams use the same weights, so they travel as one array of Q rows: L of content, then one of
the query stream for each of P targets. Outside pretraining P is 0, and there is no memory.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from plmx.kernels import xlnet
from plmx.kernels.dropout import dropout, fold_in
from plmx.kernels.positions import sinusoid
from plmx.models import layers
from plmx.models.backends import attention_function
from plmx.models.config import EncoderConfig
from plmx.models.layers import Linear, Product, RowKeys, Seeds, Tokens, derive
from plmx.models.transformer import make_blocks, run_layers

Memory = Sequence[Float[Array, "B M D"]]  # Each layer's input at the M tokens before a row.
# Dropout counters that no token's position, and no layer's number, can be.
_QUERY_STREAM, _DISTANCES, _OUTPUT = 2**30, 2**30 + 1, 2**30 + 2


class Order(NamedTuple):
  """What a row predicts, and in which order."""

  ranks: Int[Array, "B L"]  # See `plmx.kernels.xlnet`.
  targets: Int[Array, "B P"]  # Positions.
  is_reversed: Bool[Array, "#B"]  # Whether the row holds its text backwards.


class TwoStreamInputs(NamedTuple):
  """What the attention of every layer gets beside the states."""

  targets: Int[Array, "B P"]
  mask: xlnet.MaskInputs
  relative_embeddings: Float[Array, "#B R D"]


class LayerMemory(NamedTuple):
  states: Float[Array, "B M D"]
  key_seeds: Seeds  # Of the memory, and then of the content stream.


class TwoStreamAttention(nn.Module):
  config: EncoderConfig

  @nn.compact
  def __call__(
    self, x: Float[Array, "B Q D"], inputs: TwoStreamInputs, seeds: Seeds, memory: LayerMemory
  ) -> Product:
    cfg = self.config
    heads = (cfg.num_heads, cfg.head_size)
    linear = functools.partial(Linear, cfg, cfg.hidden_size, use_bias=False)

    def project(name: str, x: Array, axis: int | None = layers.OUTPUTS) -> Float[Array, "B N H K"]:
      return linear(tensor_axis=axis, name=name)(x).unbiased.reshape(*x.shape[:2], *heads)

    seen = jnp.concatenate([memory.states, x[:, : x.shape[1] - inputs.targets.shape[1]]], axis=1)
    biases = ("content_bias", "distance_bias", "type_bias")
    relative = xlnet.Relative(
      project("distance", inputs.relative_embeddings, axis=None),
      **{name: self.param(name, cfg.weight_init, heads) for name in biases},
      type_vectors=self.param("type_vectors", cfg.weight_init, (2, *heads)),
    )
    drop = layers.attention_dropout(cfg, seeds, memory.key_seeds)
    query, key, value = project("query", x), project("key", seen), project("value", seen)
    if self.is_mutable_collection(layers.INSIDE):  # With these values, a mixture is its weights.
      rows, length = key.shape[:2]
      eye = jnp.broadcast_to(jnp.eye(length)[:, None], (rows, length, cfg.num_heads, length))
      weights = xlnet.reference_two_stream(query, key, eye, inputs.targets, inputs.mask, relative)
      self.sow(layers.INSIDE, layers.MAPS, weights.swapaxes(1, 2))
    mixed = attention_function(cfg)(query, key, value, inputs.targets, inputs.mask, relative, drop)
    return linear(tensor_axis=layers.INPUTS, name="output")(mixed.reshape(x.shape))


def xlnet_slots(config: EncoderConfig) -> list[layers.Slots]:
  return [layers.Slots(attention=TwoStreamAttention)] * config.num_layers


class StreamEmbeddings(nn.Module):
  """Tokens alone. The query stream starts from one vector, so that it cannot know its token."""

  config: EncoderConfig

  def setup(self) -> None:
    cfg = self.config
    self.token_embeddings = self.param("words", cfg.weight_init, (cfg.vocab_size, cfg.hidden_size))
    self.query = self.param("query", cfg.weight_init, (cfg.hidden_size,))

  def __call__(
    self, ids: Int[Array, "B L"], num_targets: int, seeds: Seeds
  ) -> Float[Array, "B Q D"]:
    queries = jnp.broadcast_to(self.query, (len(ids), num_targets, len(self.query)))
    x = jnp.concatenate([jnp.asarray(self.token_embeddings)[ids], queries], axis=1)
    return dropout(x, self.config.dropout, seeds).astype(self.config.dtype)


def _relative_embeddings(
  config: EncoderConfig,
  distances: Int[np.ndarray, "R"],
  is_reversed: Bool[Array, "#B"],
  row_keys: RowKeys,
) -> Float[Array, "#B R D"]:
  """All sines, then all cosines. A reversed row negates its distances, which suit the text."""
  clamp = config.distance_clamp
  pairs = sinusoid(np.clip(distances, -clamp, clamp) if clamp else distances, config.hidden_size)
  sines = jnp.where(is_reversed[:, None, None], -1, 1) * pairs[:, 0::2]
  embeddings = jnp.concatenate([sines, jnp.broadcast_to(pairs[:, 1::2], sines.shape)], axis=-1)
  if row_keys is not None:
    seeds = fold_in(fold_in(row_keys[:, None], _DISTANCES), distances.astype(np.uint32))
    embeddings = dropout(embeddings, config.dropout, seeds)
  return embeddings.astype(config.dtype)


def _seeds(
  row_keys: RowKeys, tokens: Tokens, targets: Int[Array, "B P"], memory_length: int
) -> tuple[Seeds, Seeds]:
  """Those of the L + P queries, and those of the M + L keys."""
  if row_keys is None:
    return None, None
  content = fold_in(row_keys[:, None], tokens.position_ids)
  queries = fold_in(jnp.take_along_axis(content, targets, axis=1), _QUERY_STREAM)
  earlier = fold_in(row_keys[:, None], np.arange(-memory_length, 0).astype(np.uint32))
  return jnp.hstack([content, queries]), jnp.hstack([earlier, content])


class XLNetEncoder(nn.Module):
  config: EncoderConfig

  def setup(self) -> None:
    self.embeddings = StreamEmbeddings(self.config)
    self.layer = make_blocks(self.config)

  def __call__(
    self,
    tokens: Tokens,
    row_keys: RowKeys = None,
    order: Order | None = None,
    memory: Memory | None = None,
  ) -> list[Float[Array, "B Q D"]]:
    """The embeddings, then each layer's output. With no `order`, every token sees all others."""
    cfg, (rows, length) = self.config, tokens.ids.shape
    order = order or Order(
      jnp.zeros((rows, length), jnp.int32), jnp.zeros((rows, 0), jnp.int32), jnp.zeros(1, bool)
    )
    memory = memory or [jnp.zeros((rows, 0, cfg.hidden_size), cfg.dtype)] * cfg.num_layers
    memory_length = memory[0].shape[1]

    def after_memory(values: Int[Array, "B L"], of_memory: int) -> Int[Array, "B N"]:
      return jnp.pad(values, ((0, 0), (memory_length, 0)), constant_values=of_memory)

    mask = xlnet.MaskInputs(
      segments=after_memory(tokens.segment_ids, 1),
      types=after_memory(tokens.type_ids, 0),
      ranks=after_memory(order.ranks, -1),
    )
    distances = xlnet.distances(memory_length, length)
    relative_embeddings = _relative_embeddings(cfg, distances, order.is_reversed, row_keys)
    inputs = TwoStreamInputs(order.targets, mask, relative_embeddings)
    seeds, key_seeds = _seeds(row_keys, tokens, order.targets, memory_length)
    x = self.embeddings(tokens.ids, order.targets.shape[1], derive(seeds, 0))
    per_layer = [
      (derive(seeds, n), LayerMemory(earlier, derive(key_seeds, n)))
      for n, earlier in enumerate(memory, start=1)
    ]
    *states, last = run_layers(cfg, self.layer, x, inputs, per_layer)
    return [*states, dropout(last, cfg.dropout, derive(seeds, _OUTPUT))]


def next_memory(memory: Memory, layer_inputs: Sequence[Array], reuse_length: int) -> Memory:
  """For the row that starts `reuse_length` tokens later. It passes no gradient."""
  return [
    jax.lax.stop_gradient(jnp.hstack([old, new[:, :reuse_length]])[:, -old.shape[1] :])
    for old, new in zip(memory, layer_inputs, strict=True)
  ]
