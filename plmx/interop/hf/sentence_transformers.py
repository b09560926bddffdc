"""The files in which sentence-transformers keeps how a model embeds a text."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import normalizers

from plmx import files
from plmx.data import hub
from plmx.data.embeddings.ranking import SIMILARITIES
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.interop.hf.tensor_files import Tensors, read_tensors
from plmx.models.pooling import Pooling

_MODULES, _MODEL = "modules.json", "config_sentence_transformers.json"
_SETTINGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta", "xlnet")]
_FLAGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens"}
_LAST_CLS = "cls_at_the_end"  # XLNet's. Their `cls` is the first token, whatever that is.
_TANH = "torch.nn.modules.activation.Tanh"
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_ON_THE_EMBEDDING = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")

# For each file, the settings that are read or change no vector, and the one value of some others.
_KNOWN: dict[str, tuple[set[str], dict[str, Any]]] = {
  "Model": (
    {"__version__", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"},
    {"model_type": "SentenceTransformer"},
  ),
  "Transformer": (
    {"max_seq_length", "do_lower_case", "unpad_inputs"},
    {
      "transformer_task": "feature-extraction",
      "modality_config": _TEXT_ONLY,
      "module_output_name": "token_embeddings",
    },
  ),
  "Pooling": ({"word_embedding_dimension", "embedding_dimension", "include_prompt"}, {}),
  "Normalize": (set(), _ON_THE_EMBEDDING),
  "Dense": (
    {"in_features", "out_features"},
    {"bias": True, "activation_function": _TANH, "use_residual": False, **_ON_THE_EMBEDDING},
  ),
}


def _read(source: str, name: str) -> dict[str, Any]:
  path = hub.model_file(source, name)
  return files.read_object(path) if path else {}


def _step_name(path: str) -> str:
  """A class from another package must not pass for one of those that plmx has."""
  name, is_theirs = path.rpartition(".")[2], path.startswith("sentence_transformers.")
  return name if is_theirs or name not in ("Transformer", "Pooling", "Normalize") else path


def _steps(source: str) -> list[tuple[str, str]] | None:
  """Each module's class and folder."""
  path = hub.model_file(source, _MODULES)
  if path is None:
    return None
  try:
    return [(_step_name(module["type"]), module["path"]) for module in files.read_json(path)]
  except (KeyError, TypeError, AttributeError):
    raise Error(f"{path} is no list of modules. Download or copy it again.") from None


def _transformer_settings(source: str) -> dict[str, Any]:
  if not hub.model_file(source, _MODULES):
    return {}
  return next(filter(None, (_read(source, name) for name in _SETTINGS)), {})


def _unknown(step: str, settings: dict[str, Any]) -> list[str]:
  free, fixed = _KNOWN[step]
  return [
    f"{key}={value}"[:80]
    for key, value in settings.items()
    if key not in free and value not in (None, {}) and fixed.get(key) != value
  ]


def _modes(settings: dict[str, Any]) -> list[str]:
  others = {key: value for key, value in settings.items() if not key.startswith("pooling_mode")}
  if modes := settings.get("pooling_mode"):  # Newer releases name the mode; older ones set flags.
    modes = list(map(str, modes if isinstance(modes, list) else [modes]))
  else:
    names = {flag: kind for kind, flag in _FLAGS.items()}
    flags = [flag for flag, is_on in settings.items() if is_on and flag not in others]
    modes = [names.get(flag, flag.removeprefix("pooling_mode_")) for flag in flags]
  return (modes or ["mean"]) + _unknown("Pooling", others)


def _count(source: str, key: str, value: Any) -> int | None:
  if value is not None and (not isinstance(value, int | float) or not value >= 1):
    raise Error(f"{source} sets {key} to {value!r}, but it must be a number above 0. Fix it.")
  return int(value) if value and value < 2**31 else None  # A huge number means none.


def read_length(source: str) -> int | None:
  """Where the model's makers cut a row. Newer releases keep that with the tokenizer."""
  if (length := _transformer_settings(source).get("max_seq_length")) is not None:
    return _count(source, "max_seq_length", length)
  settings = _read(source, "tokenizer_config.json")
  return _count(
    source, "model_max_length", settings.get("model_max_length", settings.get("max_len"))
  )


def with_casing(source: str, tokenizer: Tokenizer) -> Tokenizer:
  """sentence-transformers can lower-case a text before the tokenizer sees it."""
  if not _transformer_settings(source).get("do_lower_case"):
    return tokenizer
  own = [step] if (step := tokenizer.backend.normalizer) else []
  backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
  backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
  backend = tokenizers.Tokenizer.from_str(backend.to_str())  # Added tokens are normalised anew.
  return Tokenizer(backend, tokenizer.source, tokenizer.conventions)


def _prompts(source: str, model: dict[str, Any]) -> tuple[dict[str, str], str | None]:
  """Those that are not empty, and the name of the default if it is among them."""
  prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
  if not isinstance(prompts, dict) or not all(isinstance(p or "", str) for p in prompts.values()):
    raise Error(f"The prompts in the {_MODEL} of {source} are no texts by name. Fix them.")
  if default not in (None, "query", "document", *prompts):
    raise Error(f"{source} has the default_prompt_name {default!r}, but no such prompt. Fix it.")
  kept = {name: prompt for name, prompt in prompts.items() if prompt}
  return kept, default if default in kept else None


def _dense(source: str, folder: str, width: int) -> Tensors | None:
  """As the `pooler` layer, if it is one."""
  path = hub.model_file(source, f"{folder}/model.safetensors") or hub.model_file(
    source, f"{folder}/pytorch_model.bin"
  )
  if path is None or _unknown("Dense", _read(source, f"{folder}/config.json")):
    return None
  tensors = {name: x.astype(np.float32) for name, x in read_tensors(str(path.parent)).items()}
  wanted = {"linear.weight": (width, width), "linear.bias": (width,)}
  if {name: x.shape for name, x in tensors.items()} != wanted:
    return None
  return {"pooler/kernel": tensors["linear.weight"].T, "pooler/bias": tensors["linear.bias"]}


def read_pooling(source: str, tokenizer: Tokenizer, width: int) -> tuple[Pooling | None, Tensors]:
  """With any weights of its own.

  Steps and settings that plmx lacks become part of the kind, so that embedding with it is refused
  by their names, and the encoder can still be used.
  """
  steps = _steps(source)
  if steps is None:
    return None, {}
  model = _read(source, _MODEL)
  prompts, default = _prompts(source, model)
  if model.get("model_type") == "CrossEncoder":
    if default or len(steps) > 1:
      raise Error(
        f"{source} is a cross-encoder with a default prompt or modules of its own, which plmx "
        f"lacks. To use it without them, remove {_MODULES} from a copy of the folder."
      )
    return None, {}
  parts: list[str] = []
  weights: Tensors = {}
  normalize = False
  for number, (name, folder) in enumerate(steps):
    if name == "Transformer" and not number and not folder:
      continue
    settings = _read(source, f"{folder}/config.json") if name in _KNOWN and folder else {}
    if name == "Pooling" and not normalize:
      parts += _modes(settings) if settings else [f"missing {folder}/config.json"]
      if not tokenizer.layout(1).class_token_is_first:
        parts = [{"cls": "first token", _LAST_CLS: "cls"}.get(part, part) for part in parts]
      if prompts and not settings.get("include_prompt", True):
        parts.append("include_prompt=False")
    elif name == "Normalize":
      normalize = True
      parts += _unknown(name, settings)
    elif name == "Dense" and parts == ["cls"] and not normalize:
      weights = _dense(source, folder, width) or {}
      parts = ["pooler"] if weights else [*parts, name]
    else:
      parts.append(name)
  parts += _unknown("Transformer", _transformer_settings(source)) + _unknown("Model", model)
  if (similarity := model.get("similarity_fn_name") or "cosine") not in SIMILARITIES:
    parts.append(f"similarity_fn_name={similarity}")
  pooling = Pooling(
    " + ".join(parts) or "no Pooling module",
    normalize=normalize,
    max_length=read_length(source),
    prompts=tuple(sorted(prompts.items())),
    default_prompt_name=default,
    dimensions=_count(source, "truncate_dim", model.get("truncate_dim")),
    similarity=similarity if similarity in SIMILARITIES else "cosine",
  )
  return pooling, weights


def _write_dense(folder: Path, kernel: np.ndarray, bias: np.ndarray) -> None:
  tensors = {"linear.weight": np.ascontiguousarray(kernel.T), "linear.bias": np.asarray(bias)}
  safetensors.numpy.save_file(tensors, files.make_folder(folder) / "model.safetensors")
  sizes = {"in_features": len(kernel), "out_features": len(bias), "bias": True}
  files.write_json(folder / "config.json", sizes | {"activation_function": _TANH})


def can_compute(pooling: Pooling, tokenizer: Tokenizer) -> bool:
  is_first = tokenizer.layout(1).class_token_is_first
  return pooling.kind == "mean" or (pooling.kind in ("cls", "pooler") and is_first)


def write_pooling(
  folder: Path, pooling: Pooling, params: Tensors, width: int, tokenizer: Tokenizer
) -> None:
  """In the older form, which every release reads.

  A kind that the library lacks is written by name. It then refuses the model, where without these
  files it would take the mean.
  """
  steps = ["Transformer", "Pooling"]
  if pooling.kind == "pooler":
    steps.append("Dense")
    _write_dense(folder / "2_Dense", params["pooler/kernel"], params["pooler/bias"])
    pooling = pooling._replace(kind="cls")
  if pooling.normalize:
    steps.append("Normalize")
  modules = [
    {
      "idx": n,
      "name": str(n),
      "path": f"{n}_{step}" if n else "",
      "type": f"sentence_transformers.models.{step}",
    }
    for n, step in enumerate(steps)
  ]
  mode: dict[str, Any] = {flag: kind == pooling.kind for kind, flag in _FLAGS.items()}
  if not can_compute(pooling, tokenizer):
    mode = {"pooling_mode": _LAST_CLS if pooling.kind == "cls" else pooling.kind}
  files.write_json(folder / _MODULES, modules)
  files.write_json(
    folder / _SETTINGS[0], {"max_seq_length": pooling.max_length, "do_lower_case": False}
  )
  files.write_json(
    files.make_folder(folder / "1_Pooling") / "config.json",
    {"word_embedding_dimension": width, **mode},
  )
  model = {
    "prompts": dict(pooling.prompts),
    "default_prompt_name": pooling.default_prompt_name,
    "similarity_fn_name": pooling.similarity,
    "truncate_dim": pooling.dimensions,
  }
  files.write_json(folder / _MODEL, model)
