"""A Hugging Face model's tensors: safetensors or pytorch_model.bin, whole or in shards."""

from pathlib import Path

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np
import safetensors.numpy

from plmx import files
from plmx.data import hub
from plmx.errors import Error
from plmx.interop.torch_file import read_torch_file

Tensors = dict[str, np.ndarray]


def _read_safetensors(path: Path) -> Tensors:
  try:
    return safetensors.numpy.load_file(path)
  except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
    raise Error(
      f"{path} is cut short or is no safetensors file ({error}). Download or copy it again."
    ) from None


_READERS = {"model.safetensors": _read_safetensors, "pytorch_model.bin": read_torch_file}


def _shards(source: str, index: Path) -> list[Path]:
  places = files.read_object(index).get("weight_map")
  if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
    raise Error(f"{index} has no weight_map from tensors to files. Download or copy it again.")
  paths = []
  for name in sorted(set(places.values())):
    path = hub.model_file(source, name) if Path(name).name == name else None
    if path is None:
      raise Error(f"{index} names the shard {name}, which is not beside it. Download or copy it.")
    paths.append(path)
  return paths


def _refuse_placeholder(path: Path) -> Path:
  if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
    raise Error(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
  return path


def read_tensors(source: str) -> Tensors:
  for name, read in _READERS.items():
    if whole := hub.model_file(source, name):
      return read(_refuse_placeholder(whole))
    if index := hub.model_file(source, f"{name}.index.json"):
      shards = [read(_refuse_placeholder(path)) for path in _shards(source, index)]
      return {name: tensor for shard in shards for name, tensor in shard.items()}
  raise Error(
    f"{source} has no {' or '.join(_READERS)}. Give a model with one of them; TensorFlow "
    "checkpoints must be converted first."
  )
