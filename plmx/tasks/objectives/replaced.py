"""ELECTRA's replaced-token detection (arXiv 2003.10555).

A small generator learns masked language modelling, and its guesses fill the masks. The encoder
learns to tell, at every token, whether that is the original.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from plmx.config.defaults import Config
from plmx.errors import Error
from plmx.kernels.dropout import fold_in
from plmx.models.config import EncoderConfig
from plmx.models.encoder import make_encoder
from plmx.models.heads import Head, PretrainingModel
from plmx.models.layers import Linear, RowKeys, Tokens, gelu
from plmx.tasks.base import Batch, Context, Output, Parameters, Tree
from plmx.tasks.objectives.common import refuse_settings, score_words
from plmx.tasks.objectives.masked import MaskedLM
from plmx.tasks.text import tokens_of

_SHARED = [("encoder", "embeddings", table) for table in ("words", "types", "positions")]
# Beyond any position, which is what an encoder folds into a row's key.
_GENERATOR_STREAM, _SAMPLING_STREAM = 2**30, 2**30 + 1


class Discriminator(nn.Module):
  """For each token, the logit that it has been replaced."""

  config: EncoderConfig

  def setup(self) -> None:
    self.encoder = make_encoder(self.config)
    self.detector = Linear(self.config, self.config.hidden_size)
    self.detector_head = Linear(self.config, 1)

  def __call__(self, tokens: Tokens, row_keys: RowKeys) -> Float[Array, "B L"]:
    hidden = gelu(self.config, self.detector(self.encoder(tokens, row_keys)[-1]))
    return self.detector_head(hidden).total()[..., 0].astype(jnp.float32)


def sample(logits: Float[Array, "B P V"], seeds: UInt32[Array, "B P"]) -> Int[Array, "B P"]:
  """From each softmax, by Gumbel's noise. It is hashed, and so the same on any devices."""
  bits = fold_in(seeds[..., None], jnp.arange(logits.shape[-1]))
  uniform = ((bits >> 9).astype(jnp.float32) + 0.5) / 2**23
  return (logits - jnp.log(-jnp.log(uniform))).argmax(-1)


def _filled(batch: Batch, words: Int[Array, "B P"]) -> Int[Array, "B L"]:
  """The rows, with these words at the targets."""
  ids = jnp.asarray(batch["ids"])
  places = jnp.where(batch["is_target"], batch["target_positions"], ids.shape[1])
  return jnp.put_along_axis(ids, places, words.astype(ids.dtype), 1, inplace=False, mode="drop")


class ReplacedTokens(MaskedLM):
  def __init__(self, config: Config) -> None:
    unused = {"data.pairs": "none", "model.entities.layout": "off", "task.teacher": None}
    refuse_settings(config, unused)
    super().__init__(config)
    encoder = self.encoder_config
    if config.task.generator_width != 1 and "blocks" not in encoder.architecture.features:
      raise Error(
        f"model.encoder={encoder.encoder} cannot have layers narrower than its embeddings. Set "
        "task.generator_width=1, and lower task.generator_depth."
      )
    generator = self.generator.config
    head = self.recipe.num_predictions * generator.embedding_width * encoder.vocab_size
    layers = sum(each.flops_per_row(config.data.seq_len) for each in (encoder, generator))
    self.flops_per_row = layers + 6.0 * head

  @property
  def head(self) -> Head:
    return Head("none")

  @property
  def generator(self) -> PretrainingModel:
    """It shares the encoder's embeddings, and has heads of the same size."""
    encoder, task = self.encoder_config, self.config.task
    heads = max(round(encoder.num_heads * task.generator_width), 1)
    sizes: dict[str, Any] = {
      "num_heads": heads,
      "hidden_size": heads * encoder.head_size,
      "mlp_size": encoder.mlp_size * heads // encoder.num_heads,
      "num_layers": max(round(encoder.num_layers * task.generator_depth), 1),
    }
    if heads != encoder.num_heads:
      sizes["embedding_size"] = encoder.embedding_width
    config = dataclasses.replace(encoder, prompts=None, **sizes)
    if heads % self.config.mesh.tensor:  # A fused kernel would need a share of them.
      config = config.with_portable_kernels
    return PretrainingModel(config, Head("masked_lm"))

  def init(self, key: PRNGKeyArray) -> Parameters:
    batch, (first, second) = self.batch(0, np.arange(1)), jax.random.split(key)
    params = Discriminator(self.encoder_config).init(first, tokens_of(batch), None)["params"]
    generator = flatten_dict(self.generator.init(second, *self._inputs(batch, None))["params"])
    own = {path: weight for path, weight in generator.items() if path not in _SHARED}
    return Parameters({**params, "generator": unflatten_dict(own)})

  def weights(self, batch: Batch) -> Mapping[str, Float[Array, "B"]]:
    targets = dict.fromkeys(("generator_loss", "generator_accuracy"), batch["is_target"].sum(1))
    names = ("detection_loss", "detection_accuracy", "replaced_share")
    return targets | dict.fromkeys(names, (batch["segment_ids"] > 0).sum(1))

  def forward(self, params: Tree, batch: Batch, context: Context) -> Output:
    keys, size = batch["keys"], self.tokenizer.vocab_size
    shared = {path: weight for path, weight in flatten_dict(params).items() if path in _SHARED}
    generator = unflatten_dict(flatten_dict(params["generator"]) | shared)
    own_keys = fold_in(keys, _GENERATOR_STREAM) if context.training else None
    guessed: Any = self.generator.apply({"params": generator}, *self._inputs(batch, own_keys))
    loss, right = score_words(guessed.logits, batch["targets"], batch["is_target"], size)

    seeds = fold_in(fold_in(keys, _SAMPLING_STREAM)[:, None], batch["target_positions"])
    shown = _filled(batch, sample(jax.lax.stop_gradient(guessed.word_logits[..., :size]), seeds))
    is_replaced = shown != _filled(batch, batch["targets"])  # A right guess counts as the original.
    logits: Any = Discriminator(self.encoder_config).apply(
      {"params": params}, tokens_of(batch)._replace(ids=shown), keys if context.training else None
    )
    is_real = batch["segment_ids"] > 0
    detection = optax.sigmoid_binary_cross_entropy(logits, is_replaced).sum(1, where=is_real)
    return Output(
      {"generator_loss": loss, "detection_loss": self.config.task.detection_weight * detection},
      {
        "generator_accuracy": right,
        "detection_accuracy": (((logits > 0) == is_replaced) & is_real).sum(1),
        "replaced_share": is_replaced.sum(1),
      },
    )
