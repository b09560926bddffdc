"""Models for which transformers has no class. Their exports bring `modeling_plmx.py`.

The tensors have BERT's names. plmx reads such a folder by its settings, and never runs that file.
"""

import dataclasses
import importlib.resources
from pathlib import Path
from typing import Any

from plmx import files
from plmx.checkpoints import saved_model
from plmx.config.keys.text import OWN_CODE
from plmx.data.tokenizers import Tokenizer
from plmx.interop.hf import bert, deberta, ernie, prompts
from plmx.interop.hf.family import OUR_KEY, Family, HeadClass, Json, Weight, linear, norm
from plmx.kernels.positions import log_buckets
from plmx.models.config import EncoderConfig

_PREFIX = "plmx."
_MODULE = "modeling_plmx"
# By the head's kind.
AUTO_CLASSES = {
  "none": "AutoModel",
  "masked_lm": "AutoModelForMaskedLM",
  "sequence": "AutoModelForSequenceClassification",
  "choice": "AutoModelForMultipleChoice",
  "tagging": "AutoModelForTokenClassification",
  "span": "AutoModelForQuestionAnswering",
}


def is_ours(theirs: Json) -> bool:
  classes = theirs.get("auto_map")
  if OUR_KEY not in theirs or not isinstance(classes, dict):
    return False
  return all(f"{_MODULE}.Plmx" in str(name) for name in classes.values())


def write(
  folder: Path, model_type: str, config: EncoderConfig, tokenizer: Tokenizer
) -> dict[str, Any]:
  """Writes the modelling file, and returns the keys that it needs in config.json."""
  code = (importlib.resources.files("plmx.interop.hf") / f"{_MODULE}.py").read_text("utf-8")
  code = code.replace('MODEL_TYPE = "plmx"', f'MODEL_TYPE = "{model_type}"')
  files.write_text(folder / f"{_MODULE}.py", code)
  classes = {"AutoConfig": "PlmxConfig", "AutoModel": "PlmxModel"}
  for name in AUTO_CLASSES.values():
    classes.setdefault(name, name.replace("AutoModel", "Plmx"))
  return {
    "auto_map": {auto: f"{_MODULE}.{name}" for auto, name in classes.items()},
    "structure": _structure(config, tokenizer),
  }


def _structure(config: EncoderConfig, tokenizer: Tokenizer) -> dict[str, Any]:
  structure = {
    **config.positions._asdict(),
    **{name: value for name, value in config.block._asdict().items() if name not in OWN_CODE},
    "embedding_size": config.embedding_width,
    "windows": config.windows,
    "reads_types": config.reads_types,
    "class_token_is_first": tokenizer.layout(1).class_token_is_first,
    "position_offset": config.position_offset,
    "relative_clip": config.relative_clip,
    "convolution": config.convolution,
    "prompts": config.prompts and config.prompts.layout,
    "prompt_length": config.prompt_length,
    "entities": None,
  }
  if config.positions.relative == "disentangled":
    rows = log_buckets(config.distance_buckets, config.longest_distance).tolist()
    structure |= {"distance_buckets": config.distance_buckets, "distance_rows": rows}
  if config.entities:
    fusing, attending = config.entities.first_layers(config.num_layers)
    layers = {"first_fusing": fusing, "first_attending": attending}
    structure["entities"] = dataclasses.asdict(config.entities) | layers
  return structure


def _read_config(theirs: Json) -> dict[str, Any]:
  settings, _, _ = saved_model.parse(theirs[OUR_KEY], Path(OUR_KEY))
  # transformers may have added tokens since.
  return saved_model.without_execution(settings) | {"vocab_size": theirs["vocab_size"]}


def _write_config(config: EncoderConfig, tokenizer: Tokenizer) -> dict[str, Any]:
  written = bert.write_config(config, tokenizer)
  if config.max_length is None:  # sentence-transformers would cut texts there.
    del written["max_position_embeddings"]
  return written


def _encoder(config: EncoderConfig) -> list[Weight]:
  block, relative = config.block, config.positions.relative
  layer = list(bert.LAYER)
  if block.mlp == "gated":
    layer.append((linear, "intermediate.gate", "feed_forward/gate"))
  weights = bert.encoder_weights(_PREFIX, config, layer)
  if block.norm == "pre":
    weights = [w for w in weights if not w.ours.startswith("encoder/layer_0/attention/norm/")]
    weights += norm(f"{_PREFIX}final_norm", "encoder/final_norm")
  if not block.biases:
    weights = [w for w in weights if not w.ours.endswith("/bias") or "projection" in w.ours]
  if relative == "bucketed":
    weights.append(Weight(f"{_PREFIX}distance_biases.weight", "encoder/distance_biases"))
  if relative == "learned":
    weights += [
      Weight(
        f"{_PREFIX}encoder.layer.{n}.attention.self.{name}.weight",
        f"encoder/layer_{n}/attention/{name}",
      )
      for n in range(config.num_layers)
      for name in ("key_distances", "value_distances")
    ]
  if relative == "disentangled":
    weights += deberta.own_weights(_PREFIX, config)
  if config.entities:
    weights += ernie.own_weights(_PREFIX, config)
  if config.prompts:
    weights.append(prompts.table(_PREFIX + prompts.TABLE, config))
  return weights


def _heads(config: EncoderConfig) -> list[HeadClass]:
  has_bias = config.block.biases
  transform = linear("cls.predictions.transform.dense", "mlm_head/transform", has_bias)
  transform += norm("cls.predictions.transform.LayerNorm", "mlm_head/norm", has_bias)
  words = (*transform, Weight("cls.predictions.bias", "mlm_head/bias"))
  labels = linear("classifier", "classifier")
  before_tokens: tuple[Weight, ...] = ()
  before_text = bert.pooler(_PREFIX)
  if config.block.head_layout.startswith("modernbert"):
    before_text = before_tokens = transform
  spans = before_tokens + linear("qa_outputs", "span_head")
  return [
    HeadClass("PlmxForMaskedLM", "masked_lm", words),
    HeadClass("PlmxForSequenceClassification", "sequence", before_text + labels),
    HeadClass("PlmxForMultipleChoice", "choice", before_text + labels),
    HeadClass("PlmxForTokenClassification", "tagging", before_tokens + labels),
    HeadClass("PlmxForQuestionAnswering", "span", spans),
  ]


PLMX = Family(
  model_type="plmx",
  prefix=_PREFIX,
  base_class="PlmxModel",
  read_config=_read_config,
  write_config=_write_config,
  can_export=lambda config, tokenizer: config.positions.relative != "projected",
  has_block=lambda _: True,
  encoder=_encoder,
  heads=_heads,
  pooler=bert.pooler(_PREFIX),
  ships_code=True,
  takes_parts=True,
)
