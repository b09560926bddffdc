"""Opens whatever `init_from` or `plmx.load` names."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from plmx import files, log, plugins, storage
from plmx.checkpoints import layout, saved_model
from plmx.checkpoints.saved_model import SavedModel
from plmx.checkpoints.transfer import summarise
from plmx.config.flat import to_plain
from plmx.errors import Error
from plmx.interop.hf import reader
from plmx.models.backends import attention_function
from plmx.models.heads import param_shapes

_DTYPES = ("float32", "bfloat16", "float16")


def open_model(source: files.PathLike) -> SavedModel:
  """A run folder, one of its checkpoints, an export, or a Hugging Face folder or id."""
  source = os.path.expanduser(source)
  if storage.is_remote(source):
    return dataclasses.replace(open_model(storage.fetch(source, layout.model_files)), source=source)
  if Path(source).is_file():
    raise Error(f"{source} is a file, but a model is a folder. Give the folder that holds it.")
  is_native = saved_model.is_native(Path(source))
  model = saved_model.read(Path(source)) if is_native else reader.read(source)
  if not Path(source).exists():
    model = dataclasses.replace(model, base_model=source)
  if model.tokenizer.vocab_size > model.config.vocab_size:
    raise Error(
      f"The tokenizer of {source} has ids up to {model.tokenizer.vocab_size - 1}, but its word "
      f"table has {model.config.vocab_size} rows. Put the model's own tokenizer files there."
    )
  return model


def open_to_run(source: files.PathLike, dtype: str = "float32", **given: Any) -> SavedModel:
  """With its weights read and checked, its caller's choice of arithmetic, and any `OWN_CODE`."""
  if dtype not in _DTYPES:
    raise Error(f"dtype is {dtype!r}, but it must be one of {', '.join(_DTYPES)}.")
  model = open_model(source)
  given = {name: value for name, value in given.items() if value is not None}
  own = {name: to_plain(value) for name, value in given.items() if plugins.is_custom(value)}
  if name := next((name for name in model.own_code if name not in own), None):
    raise Error(
      f"{source} was trained with {model.own_code[name]}, and plmx runs no code that a file names. "
      f"Pass it, as {name}=... in Python or as --{name}."
    )
  model = dataclasses.replace(model, own_code=own).changed(
    dtype=dtype, **{"attention": "auto"} | given
  )
  attention_function(model.config)
  stored = flatten_dict(model.params, sep="/")
  for name, wanted in flatten_dict(param_shapes(model.module), sep="/").items():
    if name not in stored or stored[name].shape != wanted.shape:
      raise Error(
        f"{source} lacks the tensor {name} of shape {list(wanted.shape)}, which its "
        f"{model.head.kind} head and its settings call for. Restore the folder from a good copy."
      )
  return model


def log_loaded(model: SavedModel) -> SavedModel:
  """Says what was read, and hands the model on."""
  log.info(
    f"Loaded {len(flatten_dict(model.params))} tensors of {model.source}, with the head "
    f"{model.head.kind}. Skipped: {summarise(model.skipped)}."
  )
  return model
