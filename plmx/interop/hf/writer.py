"""A folder that transformers loads, and sentence-transformers too if the model has a pooling."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from plmx import files, log
from plmx.checkpoints import saved_model
from plmx.checkpoints.saved_model import SavedModel
from plmx.checkpoints.transfer import summarise
from plmx.errors import Error
from plmx.interop.hf import FAMILIES, own_code, sentence_transformers
from plmx.interop.hf.family import OUR_KEY, Family, HeadClass, with_parts_together
from plmx.interop.hf.reader import PROBLEM_TYPES
from plmx.interop.hf.tensor_files import Tensors

_USE = """```python
# pip install torch '{transformers}'
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("."{trust})
model = {auto_class}.from_pretrained("."{trust})
outputs = model(**tokenizer("A text.", return_tensors="pt"))
```"""
_EMBED = """

```python
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer("."{trust}).encode(["A text."])
```"""
_PLAIN_POOLER = """

The model has no trained pooler. Its class needs one, so that layer is the identity."""
_ENTITIES = """

That gives the model no entities. To name some, pass `entity_mask`, which is 1 on the first token of
each mention, and `entity_vectors`, which has the entity's row of `entities/vectors.npy` there."""
_OTHER_FORMATS = "Export it as onnx or orbax."


def _family(model: SavedModel) -> Family:
  cfg = model.config
  if model.own_code:
    raise Error(
      f"{model.source} has code of its own, which transformers would leave out. {_OTHER_FORMATS}"
    )
  for family in FAMILIES:
    fits = family.has_block(cfg) and (family.takes_parts or not (cfg.prompts or cfg.entities))
    if fits and family.can_export(cfg, model.tokenizer):
      return family
  raise Error(f"transformers has no model like {model.source}. {_OTHER_FORMATS}")


def _find_head(family: Family, model: SavedModel, params: Tensors) -> HeadClass | None:
  """The class that holds the most of the model's head."""
  if model.head.kind == "none":
    return None

  def holds(head_class: HeadClass) -> bool:
    return (
      head_class.kind == model.head.kind
      and head_class.suits(model.config)
      and all(weight.ours in params for weight in head_class.weights)
      and len(head_class.default_labels) in (0, len(model.head.labels))
    )

  if classes := list(filter(holds, family.heads(model.config))):
    return max(classes, key=lambda head_class: len(head_class.weights))
  raise Error(
    f"transformers has no {model.head.kind} head for {family.model_type} with "
    f"model.activation={model.config.activation}. {_OTHER_FORMATS}"
  )


def _config(family: Family, head_class: HeadClass | None, model: SavedModel) -> dict[str, Any]:
  head = model.head
  config = {
    "architectures": [head_class.architecture if head_class else family.base_class],
    "model_type": family.model_type,
    **family.write_config(model.config, model.tokenizer),
  }
  if head_class and head_class.label_bias and not head_class.default_labels:
    labels = head.labels or ("LABEL_0",)
    config["id2label"] = {str(n): label for n, label in enumerate(labels)}
    config["label2id"] = {label: n for n, label in enumerate(labels)}
  if head.task in PROBLEM_TYPES:
    config["problem_type"] = PROBLEM_TYPES[head.task]
  return config | {OUR_KEY: saved_model.describe(model.stored_settings, head, model.pooling)}


def _finish_tokenizer(model: SavedModel, folder: Path, max_length: int) -> None:
  """Adds what transformers needs beside the files that every export has."""
  settings = files.read_object(folder / "tokenizer_config.json")
  # Without their name here, transformers 5 leaves out the types and scores pairs wrongly.
  types = ["token_type_ids"] if model.config.reads_types and model.num_token_types > 1 else []
  settings["model_input_names"] = ["input_ids", *types, "attention_mask"]
  settings["model_max_length"] = model.config.max_length or max_length
  if model.head.kind == "sequence" and "seq_len" in model.head.options:  # Where `predict` cuts.
    settings["model_max_length"] = model.head.options["seq_len"]
  # Their heads read the class token at the very start or the very end of the padded row.
  settings["padding_side"] = "right" if model.tokenizer.layout(1).class_token_is_first else "left"
  files.write_json(folder / "tokenizer_config.json", settings)
  stored = files.read_object(folder / "tokenizer.json")
  merges = stored["model"].get("merges", ())
  if merges and not any(" " in part for merge in merges for part in merge):
    # The older spelling, which the releases of transformers that have NEZHA can read too.
    stored["model"]["merges"] = [" ".join(merge) for merge in merges]
    files.write_text(folder / "tokenizer.json", json.dumps(stored, ensure_ascii=False))


def write(model: SavedModel, folder: Path, max_length: int) -> str:
  family = _family(model)
  params = flatten_dict(model.params, sep="/")
  head_class = _find_head(family, model, params)
  width = model.config.hidden_size
  config = _config(family, head_class, model)
  loader, trust = config["architectures"][0], ""
  if family.ships_code:
    config |= own_code.write(folder, family.model_type, model.config, model.tokenizer)
    loader, trust = own_code.AUTO_CLASSES[model.head.kind], ", trust_remote_code=True"
  use = _USE.format(transformers=family.transformers, auto_class=loader, trust=trust)
  if model.config.entities:
    use += _ENTITIES
  if head_class is None and family.pooler and "pooler/kernel" not in params:
    params |= {"pooler/kernel": np.eye(width), "pooler/bias": np.zeros(width)}
    use += _PLAIN_POOLER
  weights = [*family.encoder(model.config), *(head_class.weights if head_class else family.pooler)]
  if left_out := params.keys() - {weight.ours for weight in weights}:
    log.warn(f"{config['architectures'][0]} has no place for: {summarise(sorted(left_out))}.")
  tensors = {}
  for parts in with_parts_together(weights):
    theirs = parts[0].theirs
    tensor = np.concatenate([part.to_theirs(params[part.ours]) for part in parts])
    # safetensors writes an array's memory as it lies, which would undo a transposition.
    name = theirs if head_class else theirs.removeprefix(family.prefix)
    tensors[name] = np.ascontiguousarray(tensor, np.float32)
  safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
  files.write_json(folder / "config.json", config)
  _finish_tokenizer(model, folder, max_length)
  if not model.pooling:
    return use
  pooling = model.pooling.within(model.config.max_length)
  pooling = pooling._replace(max_length=pooling.max_length or max_length)
  sentence_transformers.write_pooling(folder, pooling, params, width, model.tokenizer)
  if sentence_transformers.can_compute(pooling, model.tokenizer):
    return use + _EMBED.format(trust=trust)
  log.warn(f"sentence-transformers cannot pool this model with {pooling.kind}, and will refuse to.")
  return use
