"""An encoder's frozen config, and what each value of `model.encoder` means."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from plmx.errors import Error, suggestion
from plmx.kernels.positions import Sinusoids
from plmx.kernels.tiling import DEFAULT

_USUAL_LENGTH = 512
# The settings that may hold a user's code.


@functools.cache
def _normal(std: float, is_truncated: bool) -> jax.nn.initializers.Initializer:
  """Traced once for each shape, since Flax traces a parameter's initializer at every use."""
  make = jax.nn.initializers.truncated_normal if is_truncated else jax.nn.initializers.normal
  return jax.jit(make(std), static_argnames=("shape", "dtype"))


class Positions(NamedTuple):
  """How an encoder learns of word order."""

  absolute: Literal["learned", "sinusoid"] | None = None  # Added to the input.
  # Added to every head's keys and values. Or to its scores: `projected` as in Transformer-XL,
  # `bucketed` as in T5, and `disentangled` as in DeBERTa.
  relative: Literal["learned", "sinusoid", "projected", "bucketed", "disentangled"] | None = None
  rotary: bool = False  # Queries and keys are turned by their positions.


class BlockConfig(NamedTuple):
  """The `model.*` settings whose defaults are the encoder's own. These are BERT's."""

  norm: str = "post"
  mlp: str = "plain"
  biases: bool = True
  window: int = 0
  global_every: int = 3
  rotary_base: float = 10_000.0
  window_rotary_base: float = 10_000.0
  head_layout: str = "bert"
  embedding_size: int = 0
  attention_module: Any = None
  mlp_module: Any = None
  norm_module: Any = None


class Architecture(NamedTuple):
  """One value of `model.encoder`. Its code is named, not imported, since it imports this file."""

  positions: Positions
  module: str = "plmx.models.transformer:Transformer"
  slots: str = "plmx.models.layers:block_slots"  # From a config to each layer's `Slots`.
  features: tuple[str, ...] = ("blocks", "entities", "prompts", "packing")  # What it can take.
  block: BlockConfig = BlockConfig()
  reads_types: bool = True  # Whether the token types matter to it.
  drops_out_everywhere: bool = True  # Or else only after the attention, and in a head.
  truncates_init: bool = True  # Whether new weights stay within two deviations.


ENCODERS = {
  "bert": Architecture(Positions(absolute="learned")),
  "nezha": Architecture(Positions(relative="sinusoid")),
  "xlnet": Architecture(
    Positions(relative="projected"),
    module="plmx.models.xlnet:XLNetEncoder",
    slots="plmx.models.xlnet:xlnet_slots",
    features=(),
    truncates_init=False,
  ),
  "modernbert": Architecture(
    Positions(rotary=True),
    block=BlockConfig("pre", "gated", False, 64, rotary_base=160_000.0, head_layout="modernbert"),
    reads_types=False,
    drops_out_everywhere=False,
  ),
  "mpnet": Architecture(Positions(absolute="learned", relative="bucketed"), reads_types=False),
  "deberta": Architecture(
    Positions(relative="disentangled"),
    module="plmx.models.deberta:DebertaEncoder",
    slots="plmx.models.deberta:deberta_slots",
    features=("prompts", "packing", "convolution"),
    block=BlockConfig(head_layout="electra"),
  ),
  "sinusoid": Architecture(Positions(absolute="sinusoid")),
  "learned_relative": Architecture(Positions(relative="learned")),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntityConfig:
  """The `model.entities.*` settings."""

  layout: str
  width: int = 100
  num_heads: int = 4
  zero_start: bool = False

  def first_layers(self, num_layers: int) -> tuple[int, int]:
    """The first layer that fuses entities, and the first in which they attend to each other."""
    if self.layout == "paper":
      return num_layers // 2, num_layers // 2
    fusing = max(num_layers // 2 - 1, 0)
    return fusing, fusing + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptConfig:
  """The `model.prompts.*` settings."""

  layout: str
  length: int


# The optional parts of an encoder. Each is a group of settings, whose `layout` may be `off`.
PARTS = {"entities": EntityConfig, "prompts": PromptConfig}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig:
  """The `model.*` settings, which `docs/config.md` explains."""

  encoder: str
  vocab_size: int
  num_layers: int
  hidden_size: int
  num_heads: int
  mlp_size: int
  max_positions: int = 512
  position_offset: int = 0
  num_token_types: int = 2
  relative_clip: int = 64
  distance_clamp: int = 0
  distance_buckets: int = 256
  longest_distance: int = 512
  convolution: int = 0
  activation: str = "gelu"
  norm_epsilon: float = 1e-12
  init_std: float = 0.02
  dropout: float = 0.1
  attention_dropout: float = 0.1
  activation_dropout: float = 0.0
  attention: str | Callable = "auto"
  attention_tuning: str = DEFAULT.name
  row_kernels: str = "auto"
  dtype: str = "float32"
  remat: str = "none"
  layer_loop: str = "auto"
  norm: str | None = None
  mlp: str | None = None
  biases: bool | None = None
  window: int | None = None
  global_every: int | None = None
  rotary_base: float | None = None
  window_rotary_base: float | None = None
  head_layout: str | None = None
  embedding_size: int | None = None
  attention_module: Any = None
  mlp_module: Any = None
  norm_module: Any = None
  entities: EntityConfig | None = None
  prompts: PromptConfig | None = None

  @classmethod
  def from_settings(cls, model: Mapping[str, Any]) -> "EncoderConfig":
    """From `config.model`, which may hold other keys too."""
    values = {f.name: model[f.name] for f in dataclasses.fields(cls) if f.name in model}
    for name in PARTS.keys() & values.keys():
      values[name] = None if values[name]["layout"] == "off" else PARTS[name](**values[name])
    return cls(**values)

  def __post_init__(self) -> None:
    if self.encoder not in ENCODERS:
      raise Error(
        f"model.encoder is {self.encoder!r}, which plmx does not have. "
        f"{suggestion(self.encoder, ENCODERS)}"
      )
    if self.hidden_size % self.num_heads:
      raise Error(
        f"model.hidden_size ({self.hidden_size}) is no multiple of model.num_heads "
        f"({self.num_heads}). Change one of them."
      )
    if ("sinusoid" in self.positions or self.positions.rotary) and self.head_size % 2:
      raise Error(
        f"Sinusoids come in pairs, but model.hidden_size / model.num_heads is {self.head_size}. "
        "Make it even."
      )
    if self.positions.relative == "projected" and self.hidden_size % 2:
      raise Error(f"Sinusoids come in pairs, so make model.hidden_size ({self.hidden_size}) even.")
    if self.positions.relative == "learned" and not self.relative_clip:
      raise Error("A learned table cannot be unclipped. Set model.relative_clip to at least 1.")
    if self.positions.relative == "disentangled" and self.longest_distance < self.distance_buckets:
      raise Error(
        f"model.longest_distance ({self.longest_distance}) is less than model.distance_buckets "
        f"({self.distance_buckets}), so some buckets would be empty. Change one of them."
      )
    if self.convolution and "convolution" not in self.architecture.features:
      raise Error(f"model.encoder={self.encoder} has no convolution. Set model.convolution=0.")
    for name in BlockConfig._fields:
      can_differ = "blocks" in self.architecture.features
      if "rotary" in name:
        can_differ = self.positions.rotary
      if getattr(self.block, name) != getattr(self.architecture.block, name) and not can_differ:
        raise Error(
          f"model.encoder={self.encoder} has no use for model.{name}. Choose another encoder, or "
          "unset it."
        )
    for name in PARTS:
      if getattr(self, name) and name not in self.architecture.features:
        raise Error(
          f"model.encoder={self.encoder} has no place for {name}. Choose another encoder, or set "
          f"model.{name}.layout=off."
        )
    if self.attention_module and self.prompts and not self.num_input_prompts:
      raise Error(
        "model.attention_module has no place for deep prompts. Set model.prompts.layout=input."
      )
    if self.mlp_module and self.entities:
      raise Error("model.mlp_module has no place for entities. Set model.entities.layout=off.")
    if self.num_input_prompts and self.embedding_width != self.hidden_size:
      raise Error(
        "model.prompts.layout=input needs embeddings as wide as the layers, but "
        f"model.embedding_size is {self.embedding_width}. Set model.prompts.layout=deep."
      )
    if self.entities and self.entities.width % self.entities.num_heads:
      raise Error(
        f"The entity vectors have {self.entities.width} numbers, which is no multiple of "
        f"model.entities.num_heads ({self.entities.num_heads}). Change that setting."
      )

  @property
  def architecture(self) -> Architecture:
    return ENCODERS[self.encoder]

  @property
  def positions(self) -> Positions:
    return self.architecture.positions

  @property
  def block(self) -> BlockConfig:
    given = {name: getattr(self, name) for name in BlockConfig._fields}
    return self.architecture.block._replace(**{k: v for k, v in given.items() if v is not None})

  @property
  def with_portable_kernels(self) -> "EncoderConfig":
    return dataclasses.replace(self, attention="auto", row_kernels="auto")

  @property
  def windows(self) -> list[int | None]:
    """How far a token sees to either side, in each layer. None is without a limit."""
    block = self.block
    return [
      block.window if block.window and n % block.global_every else None
      for n in range(self.num_layers)
    ]

  @property
  def embedding_width(self) -> int:
    return self.block.embedding_size or self.hidden_size

  @property
  def reads_types(self) -> bool:
    """If not, only the separators tell a row's segments apart."""
    return self.architecture.reads_types and self.num_token_types > 0

  @property
  def has_tanh_gelu(self) -> bool:
    return self.activation == "gelu_tanh"

  @property
  def head_size(self) -> int:
    return self.hidden_size // self.num_heads

  @property
  def sinusoids(self) -> Sinusoids | None:
    return Sinusoids(self.relative_clip or None) if self.positions.relative == "sinusoid" else None

  @property
  def prompt_length(self) -> int:
    return self.prompts.length if self.prompts else 0

  @property
  def num_input_prompts(self) -> int:
    """The prompts that pass through the layers as tokens, before a row's own."""
    return self.prompts.length if self.prompts and self.prompts.layout == "input" else 0

  @property
  def max_length(self) -> int | None:
    """The longest input, or None if nothing limits it."""
    if self.positions.absolute != "learned" and not self.positions.rotary:
      return None
    return self.max_positions - self.position_offset - self.prompt_length

  @property
  def weight_init(self) -> jax.nn.initializers.Initializer:
    return _normal(self.init_std, self.architecture.truncates_init)

  @property
  def residual_init(self) -> jax.nn.initializers.Initializer:
    """For a sublayer's last map. Before a norm, the sum of all of them must not grow with depth."""
    if self.block.norm == "post":
      return self.weight_init
    return _normal(self.init_std / (2 * self.num_layers) ** 0.5, self.architecture.truncates_init)

  @property
  def working_length(self) -> int:
    """Where long documents are cut, even for an encoder that has no limit of its own."""
    return self.max_length or _USUAL_LENGTH

  def check_length(self, seq_len: int) -> None:
    if self.max_length is not None and seq_len > self.max_length:
      prompts, limit = "", "range of positions" if self.positions.rotary else "position table"
      if self.prompts:
        prompts = f" after its {self.prompt_length} prompts (model.prompts.length)"
      raise Error(
        f"data.seq_len is {seq_len}, but the {limit} ends at {self.max_length} tokens"
        f"{prompts}. Lower data.seq_len, raise model.max_positions, or use model.encoder=nezha, "
        "which has no limit."
      )

  @property
  def against_packing(self) -> list[str]:
    """The settings for what belongs to a whole row, which several sequences cannot share."""
    parts = [f"model.{name}" for name in PARTS if getattr(self, name)]
    if "packing" not in self.architecture.features:
      parts.append(f"model.encoder={self.encoder}")
    return parts

  def check_packing(self) -> None:
    if parts := self.against_packing:
      raise Error(
        f"data.pack cannot go with {parts[0]}, which needs a row to itself. Unset data.pack."
      )

  def flops_per_row(self, length: Any) -> Any:
    """Of the layers' products, forward and backward, without position terms. Takes arrays too."""
    keys = [length if w is None else np.minimum(length, 2 * w + 1) for w in self.windows]
    mlp = (3 if self.block.mlp == "gated" else 2) * self.mlp_size
    per_token = 4 * self.hidden_size + mlp + 2 * np.mean(keys, axis=0)
    return 6.0 * self.num_layers * length * self.hidden_size * per_token
