"""An export's README.md: what the model is, how it was made and what it scored.

Its metadata has the form that the Hugging Face hub reads. Cards get published, so a path on the
author's machine is cut down to its last part.
"""

import html
import math
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import jax
import yaml

import plmx
from plmx.checkpoints.saved_model import SavedModel
from plmx.config.flat import flatten

# The hub's name for what a head does, by its kind.
_PIPELINES = {
  "masked_lm": "fill-mask",
  "sequence": "text-classification",
  "tagging": "token-classification",
  "span": "question-answering",
  "choice": "multiple-choice",
}
# By a score's prefix: the hub's name for its split, and the key of that split's own file.
_SPLITS = {"eval": ("validation", "data.eval_path"), "test": ("test", "data.test_path")}
_SETTINGS = (
  "task.kind",
  "task.objective",
  "task.loss",
  "task.class_weights",
  "steps",
  "batch_size",
  "data.seq_len",
  "optimizer.name",
  "optimizer.learning_rate",
  "optimizer.schedule",
  "optimizer.weight_decay",
  "model.dtype",
  "seed",
)


def _escaped(text: object) -> str:
  """Labels come from other people's files, so they must not act as Markdown or HTML."""
  plain = html.escape(" ".join(str(text).split()), quote=False)
  return re.sub(r"([\\`*\[\]|])", r"\\\1", plain)


def _table(facts: Mapping[str, Any]) -> str:
  shown = {name: value for name, value in facts.items() if value not in (None, "")}
  return "| | |\n|---|---|\n" + "".join(
    f"| {_escaped(k)} | {_escaped(shown[k])} |\n" for k in shown
  )


def _names(paths: Any) -> str:
  listed = paths if isinstance(paths, list | tuple) else str(paths).split(",")
  return ", ".join(PurePath(str(path).strip()).name for path in listed)


def _data(settings: Mapping[str, Any], key: str = "data.path") -> str:
  paths = settings.get(key) or settings.get("data.path")
  return _names(paths) if paths else "plmx's built-in sample"


def _pipeline(model: SavedModel) -> str:
  if model.pooling:
    return "sentence-similarity"
  return _PIPELINES.get(model.head.kind, "feature-extraction")


def _metadata(model: SavedModel, title: str, scores: Mapping[str, float]) -> dict[str, Any]:
  metadata: dict[str, Any] = {"pipeline_tag": _pipeline(model), "tags": ["plmx"]}
  if model.base_model:
    metadata["base_model"] = model.base_model
  results = []
  for prefix, (split, key) in _SPLITS.items():
    own = {k.partition("/")[2]: v for k, v in scores.items() if k.startswith(f"{prefix}/")}
    if own:
      name = _data(flatten(model.run_record or {}), key)
      results.append(
        {
          "task": {"type": _pipeline(model)},
          "dataset": {"name": name, "type": name, "split": split},
          "metrics": [{"type": metric, "value": round(own[metric], 4)} for metric in own],
        }
      )
  return metadata | ({"model-index": [{"name": title, "results": results}]} if results else {})


def _facts(model: SavedModel) -> dict[str, Any]:
  cfg, head = model.config, model.head
  pooling = model.pooling.kind if model.pooling else ""
  if model.pooling and model.pooling.normalize:
    pooling += ", normalised"
  return {
    "Encoder": f"{cfg.encoder}: {cfg.num_layers} layers, width {cfg.hidden_size}",
    "Base model": model.base_model,
    "Parameters": f"{sum(x.size for x in jax.tree.leaves(model.params)):,}",
    "Vocabulary": f"{model.tokenizer.vocab_size:,} tokens",
    "Longest input": cfg.max_length and f"{cfg.max_length} tokens",
    "Entities": model.knowledge and f"{len(model.knowledge.vectors.array):,}, in entities/",
    "Prompts": cfg.prompts and f"{cfg.prompts.length}, {cfg.prompts.layout}",
    "Code of its own": ", ".join(model.own_code.values()),
    "Head": head.kind,
    "Task": head.task,
    "Labels": ", ".join(head.labels),
    "Pooling": pooling,
  }


def _training(record: Mapping[str, Any]) -> str:
  settings = flatten(record)
  start, rows = settings.get("init_from"), settings.get("about.train_rows")
  is_from_the_hub = start and start == settings.get("about.base_model")
  facts = {
    "Started from": start if is_from_the_hub else _names(start) if start else "random weights",
    "Data": _data(settings) + (f" ({rows:,} rows)" if rows else ""),
    **{key: settings.get(key) for key in _SETTINGS},
  }
  return f"## Training\n\n{_table(facts)}\n"


def text(model: SavedModel, use: str, has_scores: bool) -> str:
  """`use` says how to run the files. Without `has_scores`, they compute other numbers."""
  scores = {
    key: value
    for key, value in model.scores.items()
    if has_scores and isinstance(value, float) and math.isfinite(value)
  }
  title, head = f"A {model.config.encoder} encoder", model.head.task
  title += f" for {head}" if head else ""
  metadata = yaml.safe_dump(_metadata(model, title, scores), sort_keys=False, allow_unicode=True)
  shown = {key: f"{value:.4f}" for key, value in scores.items()}
  lacks = [*(() if model.run_record else ["training data"]), *(() if scores else ["scores"])]
  return (
    f"---\n{metadata}---\n\n# {_escaped(title)}\n\nExported by plmx {plmx.__version__}.\n\n"
    f"{_table(_facts(model))}\n"
    + (f"## Scores\n\n`eval` is the dev data.\n\n{_table(shown)}\n" if scores else "")
    + (_training(model.run_record) if model.run_record else "")
    + f"## Use\n\nIn this folder:\n\n{use}\n\n## Before you share it\n\nAdd "
    + "".join(f"its {part}, " for part in lacks)
    + "what it is meant for, and its licence, which that of the model it started from may limit.\n"
  )
