"""The files in which sentence-transformers keeps a model's pooling."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from plmx import files
from plmx.data import hub
from plmx.errors import Error
from plmx.interop.tensor_files import Tensors
from plmx.models.pooling import Pooling

_MODULES, _SETTINGS = "modules.json", "sentence_bert_config.json"
_FLAGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens"}
KINDS = (*_FLAGS, "pooler")
POOLER_STEPS = "cls + Dense"  # What `read_pooling` makes of a pooler that was written here.


def _read(source: str, name: str) -> dict[str, Any]:
  path = hub.model_file(source, name)
  return files.read_object(path) if path else {}


def _modes(settings: dict[str, Any]) -> list[str]:
  if modes := settings.get("pooling_mode"):  # Newer releases name the mode; older ones set flags.
    return [modes] if isinstance(modes, str) else modes
  names = {flag: kind for kind, flag in _FLAGS.items()}
  flags = [flag for flag, is_on in settings.items() if is_on and flag.startswith("pooling_mode_")]
  return [names.get(flag, flag.removeprefix("pooling_mode_")) for flag in flags]


def read_pooling(source: str) -> Pooling | None:
  """Steps that plmx lacks become part of the kind, so that only embedding with it is refused."""
  path = hub.model_file(source, _MODULES)
  if path is None:
    return None
  try:
    steps = [(m["type"].rpartition(".")[2], m["path"]) for m in files.read_json(path)]
  except (KeyError, TypeError, AttributeError):
    raise Error(f"{path} is no list of modules. Download or copy it again.") from None
  settings, parts = _read(source, _SETTINGS), []
  for name, folder in steps:
    if name == "Pooling":
      parts += _modes(_read(source, f"{folder}/config.json")) or [f"missing {folder}/config.json"]
    elif name not in ("Transformer", "Normalize"):
      parts.append(name)
  if settings.get("do_lower_case"):
    parts.append("do_lower_case")
  # Newer releases keep the length with the tokenizer, where a huge number means none.
  length = settings.get("max_seq_length") or _read(source, "tokenizer_config.json").get(
    "model_max_length"
  )
  return Pooling(
    " + ".join(parts),
    normalize=any(name == "Normalize" for name, _ in steps),
    max_length=length if isinstance(length, int) and length < 2**31 else None,
  )


def _write_dense(folder: Path, kernel: np.ndarray, bias: np.ndarray) -> None:
  tensors = {"linear.weight": np.ascontiguousarray(kernel.T), "linear.bias": np.asarray(bias)}
  safetensors.numpy.save_file(tensors, files.make_folder(folder) / "model.safetensors")
  sizes = {"in_features": len(kernel), "out_features": len(bias), "bias": True}
  tanh = {"activation_function": "torch.nn.modules.activation.Tanh"}
  files.write_json(folder / "config.json", sizes | tanh)


def write_pooling(
  folder: Path, pooling: Pooling, params: Tensors, width: int, max_length: int
) -> None:
  """In the older form, which every release reads."""
  if is_dense := pooling.kind == "pooler":
    _write_dense(folder / "2_Dense", params["pooler/kernel"], params["pooler/bias"])
    pooling = pooling._replace(kind="cls")
  steps = ["Transformer", "Pooling", *["Dense"] * is_dense, *["Normalize"] * pooling.normalize]
  modules = [
    {
      "idx": n,
      "name": str(n),
      "path": f"{n}_{step}" if n else "",
      "type": f"sentence_transformers.models.{step}",
    }
    for n, step in enumerate(steps)
  ]
  flags = {flag: kind == pooling.kind for kind, flag in _FLAGS.items()}
  files.write_json(folder / _MODULES, modules)
  files.write_json(folder / _SETTINGS, {"max_seq_length": max_length, "do_lower_case": False})
  files.write_json(
    files.make_folder(folder / "1_Pooling") / "config.json",
    {"word_embedding_dimension": width, **flags},
  )
