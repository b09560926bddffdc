"""How a family of Hugging Face models names its settings and tensors."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.models.config import BlockConfig, EncoderConfig

OUR_KEY = "plmx"  # In an export's config.json: what transformers has no key for.
Json = Mapping[str, Any]
Reshape = Callable[[np.ndarray], np.ndarray]


class Weight(NamedTuple):
  """One tensor. Each reshape is stated, never guessed from a shape, which a square would defeat."""

  theirs: str
  ours: str  # A path in the parameters, joined by slashes.
  to_ours: Reshape = np.asarray
  to_theirs: Reshape = np.asarray
  is_part: bool = False  # Of `theirs`, which holds several in order along its first axis.


def read_keys(
  theirs: Json, keys: Mapping[str, tuple[str, Any]], supported: Mapping[str, Sequence[Any]]
) -> dict[str, Any]:
  """Our settings, for each of which `keys` has their key and its default in transformers.

  A value that is not `supported` makes another model, whose tensors would load all the same.
  """
  for key, values in {**supported, "auto_map": (), "quantization_config": ()}.items():
    if theirs.get(key) is not None and theirs[key] not in values:
      raise Error(f"{key} is {theirs[key]!r}, an architecture that plmx does not have.")
  return {ours: theirs.get(key, default) for ours, (key, default) in keys.items()}


def with_parts_together(weights: Sequence[Weight]) -> list[list[Weight]]:
  groups: dict[str, list[Weight]] = {}
  for weight in weights:
    groups.setdefault(weight.theirs if weight.is_part else weight.ours, []).append(weight)
  return list(groups.values())


def linear(theirs: str, ours: str, has_bias: bool = True) -> tuple[Weight, ...]:
  """PyTorch keeps a matrix as [out, in], and Flax as [in, out]."""
  matrix = Weight(f"{theirs}.weight", f"{ours}/kernel", np.transpose, np.transpose)
  return (matrix, Weight(f"{theirs}.bias", f"{ours}/bias")) if has_bias else (matrix,)


def norm(theirs: str, ours: str, has_bias: bool = True) -> tuple[Weight, ...]:
  scale = Weight(f"{theirs}.weight", f"{ours}/scale")
  return (scale, Weight(f"{theirs}.bias", f"{ours}/bias")) if has_bias else (scale,)


@dataclasses.dataclass(frozen=True)
class HeadClass:
  """One class in transformers that puts a head on a family's encoder."""

  architecture: str
  kind: str  # As in `Head`.
  weights: Sequence[Weight]
  task: str | None = None  # If it is not the usual one of its kind.
  default_labels: Sequence[str] = ()  # Those of a pair head, which `id2label` is not about.
  tied: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Their copy: their original.
  options: Json = dataclasses.field(default_factory=dict)
  needs: Json = dataclasses.field(default_factory=dict)  # In their config, for it to be read.
  activation: str | None = None  # If the head has this one whatever the config says; ours follows.

  @property
  def label_bias(self) -> str | None:
    """Our vector that has an entry for each label."""
    if self.default_labels:
      return "pair_head/bias"
    return "classifier/bias" if self.kind in ("sequence", "tagging") else None

  def suits(self, config: EncoderConfig) -> bool:
    return self.activation in (None, config.activation)


def _has_berts_block(config: EncoderConfig) -> bool:
  return config.block == BlockConfig() and config.reads_types


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
  """Every name of theirs starts with `prefix`, which a file with no head may leave out."""

  model_type: str
  prefix: str  # With its dot.
  base_class: str  # The class in transformers that has no head.
  read_config: Callable[[Json], dict[str, Any]]  # To `model.*` settings. Raises `plmx.Error`.
  write_config: Callable[[EncoderConfig, Tokenizer], dict[str, Any]]
  can_export: Callable[[EncoderConfig, Tokenizer], bool]
  has_block: Callable[[EncoderConfig], bool] = _has_berts_block  # And the same token types.
  encoder: Callable[[EncoderConfig], Sequence[Weight]]
  heads: Callable[[EncoderConfig], Sequence[HeadClass]]
  pooler: Sequence[Weight] = ()  # Part of the base class, though a file may lack it.
  other_prefixes: Sequence[str] = ()  # Read as `prefix`.
  recognizes: Callable[[Json], bool] = lambda _: False  # A config whose `model_type` does not say.
  constants: Sequence[str] = ()  # The endings of stored buffers that are no weights.
  ships_code: bool = False  # Whether an export needs plmx's modelling file.
  takes_parts: bool = False  # Whether an export can hold prompts and entities.
  transformers: str = "transformers"  # What pip needs to install for it.
