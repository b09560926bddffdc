"""DeBERTa-v2 and v3 (arXiv 2006.03654, 2111.09543), whose scores have two terms for distances.

One table of distances serves all layers. Each layer makes queries and keys of its rows, with the
maps that it uses for the tokens.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.kernels.dropout import dropout
from plmx.kernels.positions import DistanceVectors
from plmx.models import layers, transformer
from plmx.models.config import EncoderConfig
from plmx.models.layers import AttentionInputs, Linear, Norm, Prefix, Product, Seeds, Site, Tokens

_TERMS = 3  # Of a score. Their sum is scaled as if it were one product over three times the width.


class DisentangledAttention(layers.SelfAttention):
  @nn.compact
  def __call__(
    self, x: Float[Array, "B L D"], inputs: AttentionInputs, seeds: Seeds, prefix: Prefix | None
  ) -> Product:
    cfg = self.config
    query, key, value = (
      layers.linear_in(cfg, cfg.hidden_size, name) for name in ("query", "key", "value")
    )

    def heads(linear: Linear, states: Array) -> Array:
      return linear(states).total().reshape(*states.shape[:-1], cfg.num_heads, cfg.head_size)

    scale, table = _TERMS**-0.5, inputs.distances
    assert table is not None
    relative = DistanceVectors(heads(query, table) * scale, heads(key, table), cfg.longest_distance)
    vectors = heads(query, x) * scale, heads(key, x), heads(value, x)
    mixed = self.attend(vectors, None, relative, inputs, seeds, prefix)
    return layers.linear_out(cfg, "output")(mixed.reshape(x.shape))


def deberta_slots(config: EncoderConfig) -> list[layers.Slots]:
  return [layers.Slots(DisentangledAttention)] * config.num_layers


class Convolution(nn.Module):
  """Of the embeddings, which DeBERTa-v2 adds to the first layer's output."""

  config: EncoderConfig

  @nn.compact
  def __call__(
    self,
    x: Float[Array, "B L D"],
    embeddings: Float[Array, "B L D"],
    segment_ids: Int[Array, "B L"],
    seeds: Seeds,
  ) -> Float[Array, "B L D"]:
    cfg, length = self.config, x.shape[1]
    around = (0, 0), (cfg.convolution // 2,) * 2
    padded, segments = jnp.pad(embeddings, (*around, (0, 0))), jnp.pad(segment_ids, around)
    # Padding and the other texts of a packed row count as zeros.
    neighbours = [
      jnp.where(
        (segments[:, n : n + length] == segment_ids)[..., None], padded[:, n : n + length], 0
      )
      for n in range(cfg.convolution)
    ]
    mixed = Linear(cfg, cfg.hidden_size, name="mix")(jnp.concatenate(neighbours, -1)).total()
    dropped = dropout(mixed, cfg.dropout, layers.derive(seeds, Site.CONVOLUTION))
    update = layers.gelu(cfg, Product(dropped, jnp.zeros(cfg.hidden_size)))
    return Norm(cfg, name="norm")(x + update)


class DebertaEncoder(transformer.Transformer):
  def setup(self) -> None:
    super().setup()
    cfg = self.config
    shape = 2 * cfg.distance_buckets, cfg.hidden_size
    self.distances = self.param("distances", cfg.weight_init, shape)
    self.distance_norm = Norm(cfg.with_portable_kernels)  # The table has no rows to share out.
    self.convolution = Convolution(cfg)

  def apply_layers(
    self, x: Float[Array, "B L D"], tokens: Tokens, per_layer: Sequence[tuple]
  ) -> transformer.States:
    cfg, table = self.config, self.distance_norm(jnp.asarray(self.distances)[None])[0]
    inputs = AttentionInputs(tokens.segment_ids, tokens.position_ids, table)
    if not cfg.convolution:
      return transformer.run_layers(cfg, self.layer, x, inputs, per_layer)
    seeds, prefix = per_layer[0]
    first = self.convolution(self.layer[0](x, inputs, seeds, prefix), x, tokens.segment_ids, seeds)
    return [x, *transformer.run_layers(cfg, self.layer[1:], first, inputs, per_layer[1:])]
