"""Reads a Hugging Face folder or hub id, going by the tensors more than by what it declares."""

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from plmx import files, log
from plmx.checkpoints import saved_model
from plmx.checkpoints.saved_model import SavedModel
from plmx.config.validation import check_values
from plmx.data import hub
from plmx.data.knowledge.store import load_knowledge
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.errors import Error
from plmx.interop.hf import FAMILIES, own_code, prompts, sentence_transformers
from plmx.interop.hf.family import OUR_KEY, Family, HeadClass, Json, Weight, with_parts_together
from plmx.interop.hf.tensor_files import Tensors, read_tensors
from plmx.models.config import EncoderConfig
from plmx.models.heads import Head, HeadedModel, module_for, param_shapes

PROBLEM_TYPES = {
  "classify": "single_label_classification",
  "multilabel": "multi_label_classification",
  "regress": "regression",
}
_USUAL_TASKS = {  # By the head's kind.
  "sequence": "classify",
  "tagging": "tag",
  "span": "span",
  "conditional_span": "span",
  "choice": "choice",
}
_CONFIG_NAMES = ("config.json", "bert_config.json", "ernie_config.json")
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


def _config_path(source: str) -> Path:
  for name in _CONFIG_NAMES:
    if path := hub.model_file(source, name):
      return path
  raise Error(
    f"{source} has no {' or '.join(_CONFIG_NAMES)}, so it is not a model. Give a run folder, an "
    "export, or a Hugging Face folder or id."
  )


def _family_and_settings(theirs: Json, path: Path) -> tuple[Family, dict[str, Any]]:
  if own_code.is_ours(theirs):  # plmx knows what that code computes, and does not run it.
    theirs = {**theirs, "auto_map": None}
  found = [family for family in FAMILIES if family.recognizes(theirs)]
  found += [family for family in FAMILIES if family.model_type == theirs.get("model_type")]
  offer = f"plmx reads the standard forms of: {', '.join(f.model_type for f in FAMILIES[:-1])}."
  if not found:
    raise Error(
      f"{path} has the model_type {theirs.get('model_type')!r}, an architecture that plmx does not "
      f"have. {offer}"
    )
  try:
    settings = found[0].read_config(theirs)
    check_values({f"model.{name}": value for name, value in settings.items()})
    EncoderConfig.from_settings(settings)
  except (Error, KeyError, TypeError) as error:
    raise Error(f"{path}: {error} {offer}") from None
  return found[0], settings


def _renamed(tensors: Tensors, family: Family, encoder: Sequence[Weight]) -> Tensors:
  """Under the family's names, whatever prefix and spelling the file has. No constants."""
  roots = {
    weight.theirs.removeprefix(family.prefix).split(".")[0] for weight in (*encoder, *family.pooler)
  }
  renamed = {}
  for name, tensor in tensors.items():
    name = re.sub(r"\b(gamma|beta)$", lambda old: _OLD_NORM_NAMES[old[0]], name)
    for prefix in ("module.", *family.other_prefixes):  # The first is from DataParallel.
      name = name.removeprefix(prefix)
    if not name.endswith(tuple(family.constants)):
      renamed[family.prefix + name if name.split(".")[0] in roots else name] = tensor
  return renamed


def _require(weights: Sequence[Weight], tensors: Tensors, source: str) -> None:
  if missing := [weight.theirs for weight in weights if weight.theirs not in tensors]:
    more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    raise Error(
      f"{source} lacks the tensor {missing[0]}{more}. Download or copy it again, and check that "
      "its config belongs to its weights."
    )


def _find_head(
  family: Family, config: EncoderConfig, theirs: Json, tensors: Tensors, source: str
) -> HeadClass | None:
  """The fullest class that the tensors fill. `architectures` only settles which kind it is."""

  def own(head: HeadClass) -> set[str]:
    return {weight.theirs for weight in head.weights if not weight.theirs.startswith(family.prefix)}

  # The authors of one family may have used another's class names.
  declared = {name.partition("For")[2] for name in map(str, theirs.get("architectures") or ())}
  read = [h for h in family.heads(config) if all(theirs.get(k) == v for k, v in h.needs.items())]
  begun = [head for head in read if own(head) & tensors.keys()]
  full = [head for head in begun if all(weight.theirs in tensors for weight in head.weights)]
  named = [head for head in begun if head.architecture.partition("For")[2] in declared]
  explained = set().union(*map(own, full))
  for head in begun:
    present = own(head) & tensors.keys()
    is_promised = head in named and not any(other.kind == head.kind for other in full)
    if is_promised or (present - explained and 2 * len(present) >= len(own(head))):
      _require(head.weights, tensors, source)
  kinds = {head.kind for head in named or full}
  if len(kinds) > 1:
    log.warn(
      f"The head of {source} is skipped, since it could be any of "
      f"{', '.join(head.architecture for head in full)}. Set `architectures` in its config."
    )
    return None
  best = max((h for h in full if h.kind in kinds), key=lambda h: len(h.weights), default=None)
  if best is None:
    return None
  for copy, original in best.tied.items():
    if copy in tensors and not np.array_equal(tensors[copy], tensors[original]):
      log.warn(f"The head of {source} is skipped: plmx ties {copy} to {original}, and they differ.")
      return None
  return best


def _head(head_class: HeadClass | None, theirs: Json, params: Tensors, path: Path) -> Head:
  if head_class is None:
    return Head("none")
  count = params[head_class.label_bias].size if head_class.label_bias else 0
  names: Json = {}
  if count and not head_class.default_labels:
    names = theirs.get("id2label") or {}
  if names and sorted(names) != sorted(map(str, range(count))):
    raise Error(
      f"{path} has labels for the ids {', '.join(names)}, but the head has {count} outputs. Fix "
      "its id2label."
    )
  names = names or {str(n): label for n, label in enumerate(head_class.default_labels)}
  labels = tuple(str(names.get(str(n), f"LABEL_{n}")) for n in range(count))
  task = head_class.task or _USUAL_TASKS.get(head_class.kind)
  if task in PROBLEM_TYPES:
    tasks = {problem: task for task, problem in PROBLEM_TYPES.items()}
    task = tasks.get(theirs.get("problem_type", ""), "regress" if count == 1 else task)
  return Head(head_class.kind, labels, task, head_class.options)


def _to_ours(parts: Sequence[Weight], tensors: Tensors, source: str) -> Tensors:
  """Ours, for one tensor of theirs."""
  name = parts[0].theirs
  tensor = tensors[name]
  if "float" not in tensor.dtype.name:
    raise Error(f"{name} of {source} is {tensor.dtype}. Give a model that is not quantised.")
  try:
    pieces = np.split(tensor.astype(np.float32, copy=False), len(parts))
    return {part.ours: part.to_ours(x) for part, x in zip(parts, pieces, strict=True)}
  except (ValueError, IndexError):
    raise Error(f"{name} of {source} has the wrong shape, {list(tensor.shape)}.") from None


def _check_shapes(
  weights: Sequence[Weight], params: Tensors, module: HeadedModel, source: str
) -> None:
  shapes = flatten_dict(param_shapes(module), sep="/")
  for weight in weights:
    if weight.ours in shapes and params[weight.ours].shape != shapes[weight.ours].shape:
      wanted = weight.to_theirs(np.broadcast_to(0, shapes[weight.ours].shape)).shape
      raise Error(
        f"{weight.theirs} of {source} should have the shape {list(wanted)} by its config, but does "
        "not. Check that the config belongs to the weights."
      )


def _refuse_strays(skipped: Sequence[str], encoder: Sequence[Weight], source: str) -> None:
  """A weight in the layers that has no place in ours means that the model computes otherwise."""
  stacks = {found[0] for weight in encoder if (found := re.match(r".*?\.(?=\d+\.)", weight.theirs))}
  if strays := [name for name in skipped if name.startswith(tuple(stacks))]:
    raise Error(
      f"{source} has {len(strays)} tensor(s) in its layers that its config does not explain, such "
      f"as {strays[0]}. Its config is wrong, or it is an architecture that plmx does not have."
    )


def read(source: str) -> SavedModel:
  path = _config_path(source)
  theirs = files.read_object(path)
  family, settings = _family_and_settings(theirs, path)
  config = EncoderConfig.from_settings(settings)
  tokenizer = sentence_transformers.with_casing(source, load_tokenizer(source, has_weights=True))
  encoder = family.encoder(config)
  tensors = _renamed(read_tensors(source), family, encoder)
  _require(encoder, tensors, source)
  settings |= prompts.read_settings(tensors, config, source)
  config = EncoderConfig.from_settings(settings)
  head_class = _find_head(family, config, theirs, tensors, source)
  if head_class and not head_class.suits(config):
    log.warn(f"The head of {source} is skipped: its activation is not that of the layers.")
    head_class = None

  weights = list(encoder)
  if all(weight.theirs in tensors for weight in family.pooler):
    weights += family.pooler
  if head_class:
    weights += head_class.weights
  weights += prompts.weights(config, tensors)
  weights = list({weight.ours: weight for weight in weights}.values())  # A head's own pooler wins.
  params: Tensors = {}
  for parts in with_parts_together(weights):
    params |= _to_ours(parts, tensors, source)
  used = {weight.theirs for weight in weights} | set(head_class.tied if head_class else ())
  skipped = tuple(name for name in tensors if name not in used)
  _refuse_strays(skipped, encoder, source)

  head = _head(head_class, theirs, params, path)
  pooling, dense = sentence_transformers.read_pooling(source, tokenizer, config.hidden_size)
  differs = any(not np.array_equal(params.get(name, x), x) for name, x in dense.items())
  if pooling and differs and head.kind != "none":  # The head needs its own pooler.
    pooling, dense = pooling._replace(kind="cls + Dense"), {}
  params |= dense
  length = sentence_transformers.read_length(source) if head.kind == "sequence" else None
  if length and length < (config.max_length or math.inf):
    head = dataclasses.replace(head, options={**head.options, "seq_len": length})
  if OUR_KEY in theirs:
    _, ours, our_pooling = saved_model.parse(theirs[OUR_KEY], path)
    if config.prompts or not pooling:
      pooling = our_pooling
    # The model may have been trained further in transformers, which copies keys it does not know.
    same_labels = ours.labels == head.labels or (head_class and head_class.default_labels)
    if ours.kind == head.kind and len(ours.labels) == len(head.labels) and same_labels:
      head = dataclasses.replace(head, labels=ours.labels, task=ours.task, options=ours.options)
  if prompts.TABLE in tensors and not pooling and head.task is None:
    pooling = prompts.usual_pooling(tensors, source)
  _check_shapes(weights, params, module_for(config, head), source)
  return SavedModel(
    source=source,
    settings=settings,
    head=head,
    pooling=pooling,
    tokenizer=tokenizer,
    read_params=lambda: unflatten_dict(params, sep="/"),
    skipped=skipped,
    knowledge=load_knowledge(Path(source)) if config.entities else None,
  )
