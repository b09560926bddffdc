"""XLNet's encoder (arXiv 1906.08237): Transformer-XL with a second stream that makes predictions.

Both streams use the same weights, so they travel as one array: L rows of content, then a row of the
query stream for each of P targets. Outside pretraining P is 0, and there is no memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from plmx.kernels import mesh, two_stream
from plmx.kernels.dropout import AttentionDropout, dropout, fold_in
from plmx.kernels.positions import sinusoid
from plmx.models.attention_forms import two_stream_function
from plmx.models.config import EncoderConfig
from plmx.models.layer_loop import run_layers
from plmx.models.layers import FeedForward, Linear, Logits, Norm, Site, TokenKeys, Tokens, derive

Memory = Sequence[Float[Array, "B M D"]]  # Each layer's input at the M tokens before a row.
# Dropout counters that no token's position, and no layer's number, can be.
_QUERY_STREAM, _DISTANCES, _OUTPUT = 2**30, 2**30 + 1, 2**30 + 2


class Order(NamedTuple):
  """What a row predicts, and in which order."""

  times: Int[Array, "B L"]  # See `plmx.kernels.two_stream`.
  targets: Int[Array, "B P"]  # Positions.
  is_reversed: Bool[Array, "B"]  # Whether the row holds its text backwards.


class Scene(NamedTuple):
  """What all layers share."""

  targets: Int[Array, "B P"]
  marks: two_stream.Marks
  waves: Float[Array, "#B M+2L D"]


class StreamKeys(NamedTuple):
  queries: UInt32[Array, "B L+P"] | None
  keys: UInt32[Array, "B M+L"] | None


class TwoStreamAttention(nn.Module):
  config: EncoderConfig

  @nn.compact
  def __call__(
    self, x: Float[Array, "B L+P D"], memory: Float[Array, "B M D"], scene: Scene, keys: StreamKeys
  ) -> Float[Array, "B L+P D"]:
    cfg = self.config
    heads = (cfg.num_heads, cfg.head_size)

    def project(name: str, x: Float[Array, "B N D"]) -> Float[Array, "B N H K"]:
      product = Linear(cfg, cfg.hidden_size, use_bias=False, name=name)(x)
      return product.unbiased.reshape(*x.shape[:2], *heads)

    seen = jnp.concatenate([memory, x[:, : x.shape[1] - scene.targets.shape[1]]], axis=1)
    biases = ("content_bias", "distance_bias", "type_bias")
    relative = two_stream.Relative(
      project("distance", scene.waves),
      **{name: self.param(name, cfg.weight_init, heads) for name in biases},
      type_vectors=self.param("type_vectors", cfg.weight_init, (2, *heads)),
    )
    drop = None
    if keys.queries is not None and cfg.attention_dropout:
      sites = (fold_in(side, int(Site.PROBABILITIES)) for side in keys if side is not None)
      drop = AttentionDropout.from_keys(next(sites), next(sites), heads[0], cfg.attention_dropout)
    query, key, value = project("query", x), project("key", seen), project("value", seen)
    mixed = two_stream_function(cfg)(query, key, value, scene.targets, scene.marks, relative, drop)
    update = Linear(cfg, cfg.hidden_size, use_bias=False, name="output")(mixed.reshape(x.shape))
    return Norm(cfg, name="norm")(x, update, derive(keys.queries, Site.ATTENTION_OUTPUT))


class TwoStreamLayer(nn.Module):
  config: EncoderConfig

  @nn.compact
  def __call__(
    self, x: Float[Array, "B L+P D"], scene: Scene, memory: Float[Array, "B M D"], keys: StreamKeys
  ) -> Float[Array, "B L+P D"]:
    x = TwoStreamAttention(self.config, name="attention")(mesh.shard_by_row(x), memory, scene, keys)
    return FeedForward(self.config, name="feed_forward")(mesh.shard_by_row(x), keys.queries)


class StreamEmbeddings(nn.Module):
  """Words alone. The query stream starts from one vector, so that it cannot know its token."""

  config: EncoderConfig

  def setup(self) -> None:
    cfg = self.config
    self.words = self.param("words", cfg.weight_init, (cfg.vocab_size, cfg.hidden_size))
    self.query = self.param("query", cfg.weight_init, (cfg.hidden_size,))

  def __call__(
    self, ids: Int[Array, "B L"], num_targets: int, keys: TokenKeys
  ) -> Float[Array, "B L+P D"]:
    queries = jnp.broadcast_to(self.query, (len(ids), num_targets, len(self.query)))
    x = jnp.concatenate([jnp.asarray(self.words)[ids], queries], axis=1)
    return dropout(x, self.config.dropout, keys).astype(self.config.dtype)


def _waves(
  config: EncoderConfig,
  distances: Int[np.ndarray, "R"],
  is_reversed: Bool[Array, "#B"],
  row_keys: UInt32[Array, "B"] | None,
) -> Float[Array, "#B R D"]:
  """All sines, then all cosines. A reversed row negates its distances, which suit the text."""
  clamp = config.distance_clamp
  pairs = sinusoid(np.clip(distances, -clamp, clamp) if clamp else distances, config.hidden_size)
  sines = jnp.where(is_reversed[:, None, None], -1, 1) * pairs[:, 0::2]
  waves = jnp.concatenate([sines, jnp.broadcast_to(pairs[:, 1::2], sines.shape)], axis=-1)
  if row_keys is not None:
    keys = fold_in(fold_in(row_keys[:, None], _DISTANCES), distances.astype(np.uint32))
    waves = dropout(waves, config.dropout, keys)
  return waves.astype(config.dtype)


def _stream_keys(
  row_keys: UInt32[Array, "B"] | None, tokens: Tokens, targets: Int[Array, "B P"], memory: int
) -> StreamKeys:
  if row_keys is None:
    return StreamKeys(None, None)
  content = fold_in(row_keys[:, None], tokens.position_ids)
  queries = fold_in(jnp.take_along_axis(content, targets, axis=1), _QUERY_STREAM)
  earlier = fold_in(row_keys[:, None], np.arange(-memory, 0).astype(np.uint32))
  return StreamKeys(jnp.hstack([content, queries]), jnp.hstack([earlier, content]))


class TwoStreamStack(nn.Module):
  config: EncoderConfig

  def setup(self) -> None:
    block = nn.remat(TwoStreamLayer) if self.config.remat == "layers" else TwoStreamLayer
    self.embeddings = StreamEmbeddings(self.config)
    self.layer = [block(self.config) for _ in range(self.config.num_layers)]

  def __call__(
    self,
    tokens: Tokens,
    row_keys: UInt32[Array, "B"] | None = None,
    order: Order | None = None,
    memory: Memory | None = None,
  ) -> list[Float[Array, "B L+P D"]]:
    """The embeddings, then each layer's output. With no `order`, every token sees all others."""
    cfg, (rows, length) = self.config, tokens.ids.shape
    order = order or Order(
      jnp.zeros((rows, length), jnp.int32), jnp.zeros((rows, 0), jnp.int32), jnp.zeros(1, bool)
    )
    memory = memory or [jnp.zeros((rows, 0, cfg.hidden_size), cfg.dtype)] * cfg.num_layers
    memory_length = memory[0].shape[1]

    def after_memory(marks: Int[Array, "B L"], of_memory: int) -> Int[Array, "B M+L"]:
      return jnp.pad(marks, ((0, 0), (memory_length, 0)), constant_values=of_memory)

    scene = Scene(
      order.targets,
      two_stream.Marks(
        segments=after_memory(tokens.segment_ids, 1),
        types=after_memory(tokens.type_ids, 0),
        times=after_memory(order.times, -1),
      ),
      _waves(cfg, two_stream.distances(memory_length, length), order.is_reversed, row_keys),
    )
    keys = _stream_keys(row_keys, tokens, order.targets, memory_length)
    states = [self.embeddings(tokens.ids, order.targets.shape[1], derive(keys.queries, 0))]
    own = [
      (earlier, StreamKeys._make(derive(side, number) for side in keys))
      for number, earlier in enumerate(memory, start=1)
    ]
    states += run_layers(cfg, self.layer, states[0], scene, own)
    return [*states[:-1], dropout(states[-1], cfg.dropout, derive(keys.queries, _OUTPUT))]


class PermutationOutput(NamedTuple):
  states: Float[Array, "B L D"]
  words: Logits
  memory: Memory | None  # For the row that starts `reuse_length` tokens later.

  @property
  def word_logits(self) -> Float[Array, "B P V"]:
    return self.words.total()


class PermutationModel(nn.Module):
  """The encoder with its language-model head, whose matrix is the word table."""

  config: EncoderConfig
  reuse_length: int

  @nn.compact
  def __call__(
    self,
    tokens: Tokens,
    order: Order,
    memory: Memory | None = None,
    row_keys: UInt32[Array, "B"] | None = None,
  ) -> PermutationOutput:
    cfg, length = self.config, tokens.ids.shape[1]
    encoder = TwoStreamStack(cfg, name="encoder")
    *inputs, last = encoder(tokens, row_keys, order, memory)
    logits = TiedOutput(cfg, name="lm_head")(last[:, length:], encoder.embeddings.words)
    new_memory = memory and [
      jnp.concatenate([old, new[:, : self.reuse_length]], axis=1)[:, -old.shape[1] :]
      for old, new in zip(memory, inputs, strict=True)
    ]
    return PermutationOutput(last[:, :length], logits, jax.lax.stop_gradient(new_memory))


class TiedOutput(nn.Module):
  config: EncoderConfig

  @nn.compact
  def __call__(self, x: Float[Array, "B P D"], words: Float[Array, "V D"]) -> Logits:
    bias = self.param("bias", nn.initializers.zeros, (len(words),))
    return Logits(mesh.shard_by_row(x @ words.astype(self.config.dtype).T), bias)
