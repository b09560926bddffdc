"""DeBERTa-v2 and v3, in the form that all their released models have."""

import dataclasses
from typing import Any

import numpy as np

from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.interop.hf import bert
from plmx.interop.hf.family import Family, HeadClass, Json, Weight, linear, norm, read_keys
from plmx.models.config import EncoderConfig

_PREFIX = "deberta."
_KEYS = {
  "vocab_size": ("vocab_size", 128100),
  "num_layers": ("num_hidden_layers", 24),
  "hidden_size": ("hidden_size", 1536),
  "num_heads": ("num_attention_heads", 24),
  "mlp_size": ("intermediate_size", 6144),
  "num_token_types": ("type_vocab_size", 0),
  "norm_epsilon": ("layer_norm_eps", 1e-7),
  "distance_buckets": ("position_buckets", -1),
  "convolution": ("conv_kernel_size", 0),
}
# Each key's one value that plmx has, and its default in transformers, which is another.
_FORM = {
  "relative_attention": (True, False),
  "position_biased_input": (False, True),
  "share_att_key": (True, False),
  "norm_rel_ebd": ("layer_norm", "none"),
  "pos_att_type": (["c2p", "p2c"], []),
}
_LAYER = tuple(
  (make, f"{theirs}_proj" if ".self." in theirs else theirs, ours)
  for make, theirs, ours in bert.LAYER
)


def _read_config(theirs: Json) -> dict[str, Any]:
  terms = theirs.get("pos_att_type") or []
  terms = [term.strip() for term in terms.lower().split("|")] if isinstance(terms, str) else terms
  given = {key: default for key, (_, default) in _FORM.items()} | {"conv_act": "tanh", **theirs}
  given["pos_att_type"] = sorted(terms)
  settings = bert.read_config(theirs) | read_keys(theirs, _KEYS, {})
  width, activation = settings["hidden_size"], theirs.get("hidden_act", "gelu")
  supported: dict[str, Any] = {key: (value,) for key, (value, _) in _FORM.items()} | {
    "embedding_size": (width,),
    "attention_head_size": (width // settings["num_heads"],),
    "pooler_hidden_act": ("gelu",),
  }
  if settings["convolution"]:
    supported |= {"conv_act": (activation,), "conv_groups": (1,)}
  read_keys(given, {}, supported)
  if settings["distance_buckets"] < 1:
    raise Error("position_buckets is unset, an architecture that plmx does not have.")
  longest = theirs.get("max_relative_positions", -1)
  longest = longest if longest > 0 else settings["max_positions"]
  return settings | {"encoder": "deberta", "longest_distance": longest}


def _write_config(config: EncoderConfig, tokenizer: Tokenizer) -> dict[str, Any]:
  return bert.write_config(config, tokenizer) | {
    **{key: value for key, (value, _) in _FORM.items()},
    "position_buckets": config.distance_buckets,
    "max_relative_positions": config.longest_distance,
    "conv_kernel_size": config.convolution,
    "conv_act": bert.their_activation(config),
  }


def own_weights(prefix: str, config: EncoderConfig) -> list[Weight]:
  """Those that BERT lacks."""
  weights = [Weight(f"{prefix}encoder.rel_embeddings.weight", "encoder/distances")]
  weights += norm(f"{prefix}encoder.LayerNorm", "encoder/distance_norm")
  if not config.convolution:
    return weights
  width = config.hidden_size
  matrix, bias = linear(f"{prefix}encoder.conv.conv", "encoder/convolution/mix")
  # Theirs is [out, in, neighbour], and ours has the neighbours' inputs one after another.
  matrix = matrix._replace(
    to_ours=lambda x: np.concatenate(x.T), to_theirs=lambda x: x.reshape(-1, width, width).T
  )
  last = norm(f"{prefix}encoder.conv.LayerNorm", "encoder/convolution/norm")
  return [*weights, matrix, bias, *last]


def _heads() -> list[HeadClass]:
  words, *_ = bert.heads("DebertaV2", _PREFIX)
  # Released v3 files have these tensors too, but transformers reads them only if it is told to.
  newer = (
    *linear("lm_predictions.lm_head.dense", "mlm_head/transform"),
    *norm("lm_predictions.lm_head.LayerNorm", "mlm_head/norm"),
    Weight("lm_predictions.lm_head.bias", "mlm_head/bias"),
  )
  labels = bert.pooler("") + linear("classifier", "classifier")
  return [
    words,
    dataclasses.replace(words, weights=newer, tied={}, needs={"legacy": False}),
    HeadClass("DebertaV2ForSequenceClassification", "sequence", labels),
    HeadClass("DebertaV2ForMultipleChoice", "choice", labels),
    *(head for head in bert.shared_heads("DebertaV2", _PREFIX) if head.kind != "choice"),
  ]


DEBERTA = Family(
  model_type="deberta-v2",
  prefix=_PREFIX,
  base_class="DebertaV2Model",
  read_config=_read_config,
  write_config=_write_config,
  can_export=lambda config, _: config.encoder == "deberta",
  has_block=lambda _: True,  # The encoder has only one.
  encoder=lambda cfg: bert.encoder_weights(_PREFIX, cfg, _LAYER) + own_weights(_PREFIX, cfg),
  heads=lambda _: _heads(),
  constants=bert.CONSTANTS,
)
