"""Tsinghua's ERNIE in its authors' layout. transformers' `ernie` is Baidu's, another model."""

import dataclasses
from typing import Any

import numpy as np

from plmx.errors import Error
from plmx.interop.hf import bert
from plmx.interop.hf.family import Family, HeadClass, Json, Weight, linear, norm
from plmx.models.config import EncoderConfig, EntityConfig

_PREFIX = "bert."
_FUSION = (
  (linear, "intermediate.dense_ent", "feed_forward/entity_up"),
  (linear, "output.dense_ent", "feed_forward/entity_down"),
  (norm, "output.LayerNorm_ent", "feed_forward/entity_norm"),
)
_ATTENTION = (
  *(
    (linear, f"attention.self_ent.{x}", f"entity_attention/{x}") for x in ("query", "key", "value")
  ),
  (linear, "attention.output_ent.dense", "entity_attention/output"),
  (norm, "attention.output_ent.LayerNorm", "entity_attention/norm"),
)


def _layer_types(layout: str, count: int) -> list[str]:
  fusing, attending = EntityConfig(layout=layout).first_layers(count)
  return ["sim" if n < fusing else "mix" if n < attending else "norm" for n in range(count)]


def _read_config(theirs: Json) -> dict[str, Any]:
  settings = bert.read_config({**theirs, "layer_types": None})
  for layout in ("released", "paper"):
    if theirs["layer_types"] == _layer_types(layout, settings["num_layers"]):
      return settings | {"entities": dataclasses.asdict(EntityConfig(layout=layout))}
  raise Error(f"layer_types is {theirs['layer_types']}, neither ERNIE's released nor its paper's.")


def own_weights(prefix: str, config: EncoderConfig) -> list[Weight]:
  """Those of the entities' stream."""
  assert config.entities
  weights: list[Weight] = []
  fusing, attending = config.entities.first_layers(config.num_layers)
  for n in range(fusing, config.num_layers):
    for make, theirs, ours in (*_FUSION, *(_ATTENTION if n >= attending else ())):
      weights += make(f"{prefix}encoder.layer.{n}.{theirs}", f"encoder/layer_{n}/{ours}")
  return weights


def _heads() -> list[HeadClass]:
  _, pretraining, sequence, *_ = bert.heads("Bert", _PREFIX)
  denoising = (
    *linear("cls.predictions_ent.transform.dense", "entity_head/transform"),
    *norm("cls.predictions_ent.transform.LayerNorm", "entity_head/norm"),
  )
  typing = (
    Weight("typing.weight", "classifier/kernel", np.transpose, np.transpose),
    Weight("typing.weight", "classifier/bias", lambda weight: np.zeros_like(weight[:, 0])),
  )
  return [
    pretraining,
    dataclasses.replace(pretraining, weights=(*pretraining.weights, *denoising)),
    sequence,
    dataclasses.replace(
      sequence,
      architecture="BertForEntityTyping",
      task="entity_typing",
      weights=(*bert.pooler(_PREFIX), *typing),
      options={"unbiased": True, "markers": "characters"},
    ),
  ]


ERNIE = Family(
  model_type="ernie (Tsinghua)",
  prefix=_PREFIX,
  base_class="BertModel",
  read_config=_read_config,
  write_config=bert.write_config,
  can_export=lambda *_: False,  # No library would load this layout.
  heads=lambda _: _heads(),
  encoder=lambda config: bert.encoder_weights(_PREFIX, config) + own_weights(_PREFIX, config),
  pooler=bert.pooler(_PREFIX),
  recognizes=lambda theirs: "norm" in (theirs.get("layer_types") or ()),
  constants=bert.CONSTANTS,
)
