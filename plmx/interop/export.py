"""`plmx export`: writes a model, reloads the files, and keeps them if they compute the same."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from plmx import files
from plmx.checkpoints import checksums, layout, saved_model
from plmx.checkpoints.label_layer import in_own_units
from plmx.checkpoints.saved_model import SavedModel
from plmx.checkpoints.transfer import BY_TOKEN
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.errors import Error, suggestion
from plmx.interop import model_card, signature
from plmx.interop.hf import writer as hf_writer
from plmx.interop.signature import Computed, ModelInputs
from plmx.interop.sources import open_to_run
from plmx.models.heads import Outputs

_TOLERANCE = 1e-4  # Of an output's largest value, or of 1 if that is more.
_PROBE_LENGTH = 37
_ORBAX_USE = """```python
import os
import orbax.checkpoint as ocp

params = ocp.StandardCheckpointer().restore(os.path.abspath("params"))  # NumPy arrays, by layer.
```

`model.json` has the sizes, the head and the labels. With plmx installed, `plmx.load(".")` gives the
whole model, and `init_from` takes this folder."""


def _write_orbax(model: SavedModel, folder: Path, max_length: int) -> str:
  import orbax.checkpoint as ocp

  with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder / layout.PARAMS, model.params)
  checksums.write(folder, layout.PARAMS)
  saved_model.write_description(folder, model.stored_settings, model.head, model.pooling)
  return _ORBAX_USE


def _reload_with_plmx(model: SavedModel, folder: Path) -> Computed:
  own = {name: model.settings[name] for name in model.own_code}
  return signature.compiled(open_to_run(folder, **own))


def _write_onnx(model: SavedModel, folder: Path, max_length: int) -> str:
  from plmx.interop.onnx import writer

  return writer.write(model, folder, max_length)


def _reload_onnx(model: SavedModel, folder: Path) -> Computed:
  from plmx.interop.onnx import writer

  return writer.reload(folder)


class Format(NamedTuple):
  # Writes the files for inputs up to a length, and returns the card's section on using them.
  write: Callable[[SavedModel, Path, int], str]
  reload: Callable[[SavedModel, Path], Computed]  # What those files compute.


FORMATS = {
  "hf": Format(hf_writer.write, _reload_with_plmx),
  "orbax": Format(_write_orbax, _reload_with_plmx),
  "onnx": Format(_write_onnx, _reload_onnx),
}


def _without_spare_rows(model: SavedModel) -> SavedModel:
  """Training never predicts the rows beyond the vocabulary, but other programs would."""
  size = model.tokenizer.vocab_size
  if not model.hides_spare_rows or size == model.config.vocab_size:
    return model
  params = flatten_dict(model.params, sep="/")
  params |= {name: params[name][:size] for name in BY_TOKEN if name in params}
  return model.with_params(unflatten_dict(params, sep="/")).changed(vocab_size=size)


def _probe(model: SavedModel, length: int) -> ModelInputs:
  """Three rows of random tokens, types and entities, two of them padded."""
  rng, tokenizer = np.random.default_rng(0), model.tokenizer
  mask = np.arange(length) < np.array([[length], [length // 2 + 1], [1]])
  ids = np.where(mask, rng.choice(tokenizer.ordinary_ids, mask.shape), tokenizer.special("pad"))
  arrays: Any = (ids, mask, mask * rng.integers(model.num_token_types, size=mask.shape))
  arrays = [array.astype(np.int32) for array in arrays]
  if entities := model.config.entities:
    vectors = rng.standard_normal((*mask.shape, entities.width), np.float32)
    arrays += [(rng.random(mask.shape) < 0.2).astype(np.int32), vectors / entities.width**0.5]
  return ModelInputs(*arrays)


def _largest_difference(want: Outputs, got: Outputs, model: SavedModel) -> float:
  """Over the outputs that the export has, which must include one of its head's."""
  shared = want.keys() & got.keys()
  if not shared - {"last_hidden_state", "embedding"} and model.head.kind != "none":
    raise Error(f"The export of {model.source} has lost its head, so it was not kept.")
  differences = []
  for name in sorted(shared):
    ours, theirs = np.asarray(want[name]), np.asarray(got[name])
    if not np.isfinite(ours).all():
      raise Error(f"The {name} of {model.source} are not finite. Export an earlier checkpoint.")
    difference = float(np.abs(ours - theirs).max()) if ours.shape == theirs.shape else np.inf
    allowed = _TOLERANCE * max(1.0, float(np.abs(ours).max()))
    if not difference <= allowed:
      raise Error(
        f"The export's {name} differ from those of {model.source} by {difference:.1e}, where "
        f"{allowed:.1e} is allowed, so it was not kept. Try another format, and report this."
      )
    differences.append(difference)
  return max(differences)


def _relative_error(want: Outputs, got: Outputs) -> float:
  """The most of any output, on the row that has no padding."""
  rows = [(np.asarray(want[name][0]), got[name][0]) for name in got]
  return max(float(np.linalg.norm(a - b) / np.linalg.norm(a)) for a, b in rows)


def export(
  model: SavedModel,
  kind: str,
  output: files.PathLike,
  max_length: int | None = None,
  int8: bool = False,
) -> dict[str, Any]:
  """`max_length` is the longest input that the export is made for."""
  if kind not in FORMATS:
    raise Error(f"There is no export format {kind!r}. {suggestion(kind, FORMATS)}")
  if int8 and kind != "onnx":
    raise Error(f"int8 is only for the format onnx, not for {kind}. Leave it out.")
  limit = model.config.max_length
  length = max_length or model.config.working_length
  if not 0 < length <= (limit or length):
    raise Error(f"max_length is {length}, but {model.source} takes 1 to {limit} tokens.")
  attention = model.config.attention if "attention" in model.own_code else "auto"
  model = in_own_units(_without_spare_rows(model.changed(dtype="float32", attention=attention)))
  with files.new_folder(output) as folder:
    model.tokenizer.save(folder)
    if model.knowledge:
      model.knowledge.save(folder)
    use = FORMATS[kind].write(model, folder, length)
    if load_tokenizer(folder).fingerprint != model.tokenizer.fingerprint:
      raise Error(f"The tokenizer of {model.source} changed when it was written. Report this.")
    probe = _probe(model, min(length, _PROBE_LENGTH))
    want = signature.compiled(model)(probe)
    got = FORMATS[kind].reload(model, folder)(probe)
    result = {"largest_difference": _largest_difference(want, got, model)}
    if int8:
      from plmx.interop.onnx import writer

      use += writer.quantize(folder)
      result["int8_relative_error"] = _relative_error(want, writer.reload(folder)(probe))
    files.write_text(folder / "README.md", model_card.text(model, use, has_scores=not int8))
  return {"format": kind, "output": str(Path(output)), **result}
