"""`Encoder`, and the stack of BERT (arXiv 1810.04805), NEZHA (1909.00204) and their baselines."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from plmx.kernels.dropout import dropout, fold_in
from plmx.kernels.positions import sinusoid
from plmx.models.config import EncoderConfig
from plmx.models.entity_stream import FusingLayer, new_stream
from plmx.models.layer_loop import run_layers
from plmx.models.layers import Layer, Norm, TokenKeys, Tokens, derive
from plmx.models.packing import Packing
from plmx.models.prompts import Prompts
from plmx.models.two_stream import TwoStreamStack


class Embeddings(nn.Module):
  config: EncoderConfig

  def setup(self) -> None:
    cfg = self.config
    self.words = self.param("words", cfg.weight_init, (cfg.vocab_size, cfg.hidden_size))
    self.types = self.param("types", cfg.weight_init, (cfg.num_token_types, cfg.hidden_size))
    if cfg.positions.absolute == "learned":
      self.positions = self.param(
        "positions", cfg.weight_init, (cfg.max_positions, cfg.hidden_size)
      )
    self.norm = Norm(cfg)

  def __call__(
    self, tokens: Tokens, keys: TokenKeys, first_words: Float[Array, "P D"] | None = None
  ) -> Float[Array, "B L D"]:
    """`first_words` take the place of the first tokens' own vectors."""
    cfg = self.config
    x = jnp.asarray(self.words)[tokens.ids]
    if first_words is not None:
      first = jnp.broadcast_to(first_words, (len(x), *first_words.shape))
      x = jnp.concatenate([first, x[:, len(first_words) :]], axis=1)
    # Selects, because a gather's gradient would make every token contend for the same two rows.
    for index, row in enumerate(self.types):
      x += jnp.where(tokens.type_ids[..., None] == index, row, 0)
    if cfg.positions.absolute == "learned":
      x += jnp.asarray(self.positions)[tokens.position_ids + cfg.position_offset]
    elif cfg.positions.absolute == "sinusoid":
      # Scaled as in the original Transformer; the unit-size waves would drown the words otherwise.
      waves = jnp.asarray(sinusoid(np.arange(x.shape[1] + cfg.prompt_length), cfg.hidden_size))
      x = x * cfg.hidden_size**0.5 + waves[tokens.position_ids]
    return dropout(self.norm(x), cfg.dropout, keys)


def _after_prompts(tokens: Tokens, count: int, added: int) -> Tokens:
  """Moved on by `count` positions, after `added` new tokens. RoBERTa's padding, at -1, stays."""
  places = jnp.where(tokens.position_ids < 0, -1, tokens.position_ids + count)
  if not added:
    return tokens._replace(position_ids=places)
  first = jnp.zeros((len(places), added), places.dtype)
  pairs = zip(
    (first, first, first + 1, first + jnp.arange(added)), (*tokens[:3], places), strict=True
  )
  return Tokens(*(jnp.concatenate(pair, axis=1) for pair in pairs))  # type: ignore[arg-type]


class Stack(nn.Module):
  config: EncoderConfig

  def setup(self) -> None:
    cfg, count = self.config, self.config.num_layers
    plain: Any
    fusing: Any
    plain, fusing = (nn.remat(b) if cfg.remat == "layers" else b for b in (Layer, FusingLayer))
    self.first_fusing, attending = cfg.entities.first_layers(count) if cfg.entities else (count, 0)
    self.embeddings, self.prompts = Embeddings(cfg), Prompts(cfg) if cfg.prompts else None
    self.layer = [
      plain(cfg) if n < self.first_fusing else fusing(cfg, n >= attending) for n in range(count)
    ]

  def __call__(
    self, tokens: Tokens, row_keys: UInt32[Array, "B"] | None = None
  ) -> list[Float[Array, "B L D"]]:
    cfg, prompts = self.config, self.prompts
    added = cfg.prompt_length if cfg.prompts and cfg.prompts.layout == "input" else 0
    stream = new_stream(tokens, cfg) if cfg.entities else None
    stream = stream and stream._replace(positions=stream.positions + added)
    tokens = _after_prompts(tokens, cfg.prompt_length, added) if prompts else tokens
    keys, prompt_keys = (
      None if row_keys is None else fold_in(row_keys[:, None], places)
      for places in (tokens.position_ids, jnp.arange(cfg.prompt_length))
    )
    packing = None
    if tokens.packed_places is not None:
      packing = Packing(tokens.packed_places, tokens.segment_ids)
      tokens, keys = jax.tree.map(packing.pack, (tokens._replace(packed_places=None), keys))
      tokens = tokens._replace(segment_ids=packing.segment_ids)
    words = prompts.words() if prompts and added else None
    states = [self.embeddings(tokens, derive(keys, 0), words)]
    own = [
      (
        derive(keys, n + 1),
        prompts.prefix(n, len(tokens.ids), derive(prompt_keys, n + 1))
        if prompts and not added
        else None,
      )
      for n in range(cfg.num_layers)
    ]
    plain, segments = self.first_fusing, tokens.segment_ids
    states += run_layers(cfg, self.layer[:plain], states[0], segments, own[:plain])
    for layer, arguments in zip(self.layer[plain:], own[plain:], strict=True):
      x, stream = layer(states[-1], segments, *arguments, stream)
      states.append(x)
    if packing:
      return list(map(packing.unpack, states))
    return [x[:, added:] for x in states] if added else states


class Encoder(nn.Module):
  """Any value of `model.encoder`."""

  config: EncoderConfig

  def setup(self) -> None:
    self.stack: Any = (TwoStreamStack if self.config.has_two_streams else Stack)(self.config)
    nn.share_scope(self, self.stack)

  @property
  def embeddings(self) -> Any:
    return self.stack.embeddings

  def __call__(
    self, tokens: Tokens, row_keys: UInt32[Array, "B"] | None = None
  ) -> list[Float[Array, "B L D"]]:
    """The embeddings, then each layer's output. Dropout is on if the rows have keys."""
    return self.stack(tokens, row_keys)
