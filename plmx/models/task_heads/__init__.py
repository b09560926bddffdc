"""An encoder with one head. Each module here is one `Head.kind`, and holds its `Model`."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from plmx.errors import Error, suggestion
from plmx.kernels.dropout import dropout, fold_in
from plmx.models.config import EncoderConfig
from plmx.models.encoder import Encoder, Tokens

RowKeys = UInt32[Array, "B"] | None  # None turns dropout off.
Outputs = dict[str, Float[Array, "B ..."]]  # Float32, under the names that exports give them.
LABEL_LAYER = "classifier"  # The layer whose outputs are a head's `labels`.
TRAINED_HERE = "labels_by_name"  # A head's option. Other people's heads also go by their numbers.
_HEAD_STREAM = 2**31  # Beyond any position, which is what the encoder folds into a row's key.


@dataclasses.dataclass(frozen=True)
class Head:
  """What a model ends in."""

  kind: str
  labels: tuple[str, ...] = ()
  task: str | None = None  # The `task.kind` that says what the outputs mean.
  options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # JSON values.


class HeadedModel(nn.Module):
  """A subclass adds its layers in `setup`, after this one's, and defines `outputs`."""

  config: EncoderConfig
  head: Head

  def setup(self) -> None:
    self.encoder = Encoder(self.config)

  def __call__(
    self, tokens: Tokens, class_positions: Int[Array, "B"], row_keys: RowKeys = None
  ) -> Outputs:
    return self.outputs(self.encoder(tokens, row_keys)[-1], tokens, class_positions, row_keys)

  def states(self, tokens: Tokens, row_keys: RowKeys = None) -> list[Float[Array, "B L D"]]:
    """The embeddings, then each layer's output."""
    return self.encoder(tokens, row_keys)

  def outputs(
    self,
    states: Float[Array, "B L D"],
    tokens: Tokens,
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Outputs:
    raise NotImplementedError

  def drop(self, x: Float[Array, "B N D"], row_keys: RowKeys, site: int) -> Float[Array, "B N D"]:
    """Dropout in the head. Each `site` has a mask of its own."""
    if row_keys is None:
      return x
    keys = fold_in(fold_in(row_keys, _HEAD_STREAM + site)[:, None], jnp.arange(x.shape[1]))
    return dropout(x, self.config.dropout, keys)


def module_for(config: EncoderConfig, head: Head) -> HeadedModel:
  """Only built-in kinds, because a kind is read from files and must never name code to run."""
  kinds = [found.name for found in pkgutil.iter_modules(__path__)]
  if head.kind not in kinds:
    raise Error(
      f"The model's head is {head.kind!r}, which this plmx does not have. "
      f"{suggestion(head.kind, kinds)}"
    )
  return importlib.import_module(f"{__name__}.{head.kind}").Model(config, head)


def new_params(module: HeadedModel, key: PRNGKeyArray) -> dict[str, Any]:
  row = jnp.zeros((1, 2), jnp.int32)
  tokens = Tokens(row, row, row + 1, row + jnp.arange(2))
  return dict(module.init(key, tokens, row[:, 0])["params"])


@functools.lru_cache(maxsize=16)  # Loading asks twice, and tracing a deep model takes seconds.
def _shapes(config: EncoderConfig, head: Head) -> dict[str, Any]:
  return jax.eval_shape(lambda: new_params(module_for(config, head), jax.random.key(0)))


def param_shapes(module: HeadedModel) -> dict[str, Any]:
  return jax.tree.map(lambda leaf: leaf, _shapes(module.config, module.head))  # A copy.
