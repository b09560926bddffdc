"""A model in memory, whichever format it came from, and plmx's own: runs and orbax exports."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from plmx import files, plugins
from plmx.checkpoints import checksums, layout
from plmx.checkpoints.layout import DESCRIPTION, FROZEN, PARAMS
from plmx.config.keys import all_settings
from plmx.config.keys.text import OWN_CODE
from plmx.data.knowledge.store import Knowledge, load_knowledge
from plmx.data.tokenizers import Tokenizer
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.errors import Error
from plmx.models.config import PARTS, BlockConfig, EncoderConfig
from plmx.models.heads import Head, HeadedModel, module_for
from plmx.models.pooling import Pooling

FORMAT, FORMAT_VERSION = "model", 2
TEACHER = "teacher"  # Among a run's frozen weights. It is no part of the run's model.

Params = dict[str, Any]  # Nested dictionaries of NumPy arrays, named as the Flax modules name them.

# These act only in training, so an experiment keeps its own values of them.
_TRAINING_ONLY = (
  "dropout",
  "attention_dropout",
  "activation_dropout",
  "init_std",
  "entities.zero_start",
)


def without_execution(settings: Mapping[str, Any]) -> dict[str, Any]:
  """Leaves out its number type, what a resumed run may change, and any code that it names."""
  changeable = {key for key, each in all_settings().items() if each.may_change or each.is_code}
  return {
    name: value
    for name, value in settings.items()
    if name != "dtype" and f"model.{name}" not in changeable
  }


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedModel:
  source: str  # What messages call it.
  settings: Mapping[str, Any]  # The `model.*` keys, without that prefix.
  head: Head
  pooling: Pooling | None
  tokenizer: Tokenizer
  read_params: Callable[[], Params]
  skipped: tuple[str, ...] = ()  # The tensors in its files that have no place in `params`.
  hides_spare_rows: bool = False  # Whether training kept ids beyond the tokenizer's out of play.
  run_record: Mapping[str, Any] | None = None  # The config.json of its run, if it is one.
  scores: Mapping[str, Any] = dataclasses.field(
    default_factory=dict
  )  # Its run's, of these weights.
  base_model: str | None = None  # The hub's id of this model, or of the one that it descends from.
  knowledge: Knowledge | None = None
  # The names of the user's code that it was trained with, by setting. `settings` has the code
  # itself only once the user has given it again.
  own_code: Mapping[str, str] = dataclasses.field(default_factory=dict)

  @functools.cached_property
  def params(self) -> Params:
    """They may hold more than `module` uses, such as a pooler."""
    return self.read_params()

  @property
  def config(self) -> EncoderConfig:
    return EncoderConfig.from_settings(self.settings)

  @property
  def module(self) -> HeadedModel:
    return module_for(self.config, self.head)

  def changed(self, **settings: Any) -> "SavedModel":
    return self.with_params(self.params, settings={**self.settings, **settings})

  def with_params(self, params: Params, **fields: Any) -> "SavedModel":
    return dataclasses.replace(self, read_params=lambda: params, **fields)

  @property
  def stored_settings(self) -> dict[str, Any]:
    """As JSON values, without this process's choices of arithmetic."""
    return {**self.settings, "dtype": "float32", "attention": "auto", **self.own_code}

  @property
  def num_token_types(self) -> int:
    """Without a table of types, an encoder compares or ignores them, whatever their range."""
    used = 1 + max(slot.type_id for slot in self.tokenizer.layout(2).slots)
    has_table = "types" in self.params["encoder"]["embeddings"]
    return self.config.num_token_types if has_table else max(used, self.config.num_token_types)

  @property
  def architecture(self) -> dict[str, Any]:
    """The settings without which the weights mean nothing, defaults included."""
    settings = without_execution({"summary_dropout": False, **self.settings, **vars(self.config)})
    for group in PARTS:
      if part := settings.pop(group):  # One that is off leaves the experiment free to add it.
        settings |= {f"{group}.{name}": value for name, value in vars(part).items()}
    return {name: value for name, value in settings.items() if name not in _TRAINING_ONLY}


def _pooling_as_json(pooling: Pooling) -> dict[str, Any]:
  """What few models have is written only for those."""
  stored = {
    name: value
    for name, value in pooling._asdict().items()
    if name in ("kind", "normalize", "max_length") or value != Pooling._field_defaults[name]
  }
  if pooling.prompts:
    stored["prompts"] = dict(pooling.prompts)
  return stored


def describe(settings: Mapping[str, Any], head: Head, pooling: Pooling | None) -> dict[str, Any]:
  """What model.json holds. A release that knows only version 1 would ignore a block's settings."""
  is_of_version_1 = all(settings.get(name) is None for name in BlockConfig._fields)
  return {
    "format": FORMAT,
    "format_version": 1 if is_of_version_1 else FORMAT_VERSION,
    "model": dict(settings),
    "head": dataclasses.asdict(head),
    "pooling": _pooling_as_json(pooling) if pooling else None,
  }


def write_description(
  folder: Path, settings: Mapping[str, Any], head: Head, pooling: Pooling | None
) -> None:
  files.write_json(folder / DESCRIPTION, describe(settings, head, pooling))


def parse(description: Any, path: Path) -> tuple[dict[str, Any], Head, Pooling | None]:
  """The reverse of `describe`."""
  files.check_version(description, path, FORMAT, FORMAT_VERSION)
  try:
    settings, head, pooling = (description[key] for key in ("model", "head", "pooling"))
    EncoderConfig.from_settings(settings)
    head = Head(**head | {"labels": tuple(head["labels"])})
    if pooling:
      pooling = Pooling(**pooling | {"prompts": tuple(pooling.get("prompts", {}).items())})
    return settings, head, pooling
  except (AttributeError, KeyError, TypeError) as error:
    raise Error(f"{path} is damaged ({error!r}). Restore it from a good copy.") from None


def restore(folder: Path) -> Params:
  """An orbax tree as NumPy arrays, whatever mesh wrote it."""
  import orbax.checkpoint as ocp

  checkpoint, item = (folder.parent, f"{PARAMS}/") if folder.name == PARAMS else (folder, "")
  way_out = "Restore it from a copy, or give an earlier checkpoint's folder."
  if problem := checksums.verify(checkpoint, item):
    raise Error(f"The checkpoint {checkpoint} is damaged: {problem}. {way_out}")
  # The handler, because a checkpointer warns about a folder that is one item of a checkpoint.
  handler, place = ocp.PyTreeCheckpointHandler(), epath.Path(folder.resolve())
  try:
    stored: Any = handler.metadata(place)
    on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored.tree)
    return handler.restore(place, args=ocp.args.PyTreeRestore(restore_args=on_host))
  except Exception as error:  # Orbax reports damage with many types, the bare Exception among them.
    reason = str(error).strip()[:200]
    raise Error(f"The checkpoint {folder} cannot be read ({reason}). {way_out}") from None


def is_native(path: Path) -> bool:
  """Whether it is a run folder, one of its checkpoints, or an export that plmx describes."""
  root = layout.root_of(path)
  return path.is_dir() and ((root / DESCRIPTION).is_file() or bool(layout.record_in(root)))


def _scores_of(checkpoint: Path, root: Path) -> dict[str, Any]:
  """The run's result, which has the test scores too, if that is of this checkpoint."""
  result = files.read_object(root / layout.RESULT) if (root / layout.RESULT).is_file() else {}
  is_the_same = str(result.get("best_step", result.get("step"))) == checkpoint.name
  if is_the_same and checkpoint.parent.name != layout.FINISHED:
    return {key: value for key, value in result.items() if "/" in key}
  own = checkpoint / layout.SCORES
  return files.read_object(own).get("scores", {}) if own.is_file() else {}


def read(path: Path) -> SavedModel:
  root = layout.root_of(path)
  if not (root / DESCRIPTION).is_file():
    raise Error(
      f"{root} has no {DESCRIPTION}, so its run trained no text encoder. Give another model. "
      "TransE's vectors go in data.entity_vectors, and export with --format vectors."
    )
  settings, head, pooling = parse(files.read_json(root / DESCRIPTION), root / DESCRIPTION)
  place, record = layout.newest_params(path), layout.record_in(root)

  def read_params() -> Params:
    frozen = restore(root / FROZEN)[PARAMS] if (root / FROZEN).is_dir() else {}
    frozen.pop(TEACHER, None)
    return unflatten_dict(flatten_dict(frozen) | flatten_dict(restore(place)))

  return SavedModel(
    source=str(path),
    settings=without_execution(settings),
    head=head,
    pooling=pooling,
    tokenizer=load_tokenizer(root),
    knowledge=load_knowledge(root),
    read_params=read_params,
    hides_spare_rows=place.parent != root,  # An export has none that a run hid.
    run_record=record,
    scores=_scores_of(place.parent, root),
    base_model=(record or {}).get("about", {}).get("base_model"),
    own_code={name: settings[name] for name in OWN_CODE if plugins.is_custom(settings.get(name))},
  )
