"""Tsinghua's ERNIE in its authors' layout. transformers' `ernie` is Baidu's, another model."""

import dataclasses
from typing import Any

import numpy as np

from plmx.errors import Error
from plmx.interop.families import Family, HeadTable, Json, Link, bert, linear, norm
from plmx.models.config import EncoderConfig, EntityConfig

_TYPE, _PREFIX = "ernie (Tsinghua)", "bert."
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


def _encoder_links(config: EncoderConfig) -> list[Link]:
  assert config.entities
  links = bert.encoder_links(_PREFIX, config)
  fusing, attending = config.entities.first_layers(config.num_layers)
  for n in range(fusing, config.num_layers):
    for make, theirs, ours in (*_FUSION, *(_ATTENTION if n >= attending else ())):
      links += make(f"{_PREFIX}encoder.layer.{n}.{theirs}", f"encoder/layer_{n}/{ours}")
  return links


def _heads() -> list[HeadTable]:
  _, pretraining, sequence, *_ = bert.heads(_TYPE, "Bert", _PREFIX)
  denoising = (
    *linear("cls.predictions_ent.transform.dense", "entity_head/transform"),
    *norm("cls.predictions_ent.transform.LayerNorm", "entity_head/norm"),
  )
  typing = (
    Link("typing.weight", "classifier/kernel", np.transpose, np.transpose),
    Link("typing.weight", "classifier/bias", lambda weight: np.zeros_like(weight[:, 0])),
  )
  return [
    pretraining,
    dataclasses.replace(pretraining, links=(*pretraining.links, *denoising)),
    sequence,
    dataclasses.replace(
      sequence,
      architecture="BertForEntityTyping",
      task="entity_typing",
      links=(*bert.pooler(_PREFIX), *typing),
      options={"unbiased": True, "markers": "characters"},
    ),
  ]


FAMILIES = (
  Family(
    model_type=_TYPE,
    prefix=_PREFIX,
    base_class="BertModel",
    read_config=_read_config,
    write_config=bert.write_config,
    holds=lambda *_: False,  # No library would load it.
    encoder=_encoder_links,
    pooler=bert.pooler(_PREFIX),
    claims=lambda theirs: "norm" in (theirs.get("layer_types") or ()),
    constants=bert.CONSTANTS,
  ),
)
HEADS = _heads()
