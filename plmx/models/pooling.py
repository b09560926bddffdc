"""From an encoder's states to one vector for each text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.config.keys.contrastive import POOLINGS
from plmx.errors import Error
from plmx.models.heads import class_states

# The states that each mean takes, where 0 is the embeddings and 1 the first layer's output.
_AVERAGED = {"mean": (-1,), "first_last_mean": (1, -1), "embedding_last_mean": (0, -1)}


class Pooling(NamedTuple):
  kind: str = "mean"
  normalize: bool = False
  max_length: int | None = None  # Where the model's makers cut a text before they embed it.

  def check(self) -> None:
    if self.kind not in POOLINGS:
      raise Error(
        f"The pooling is {self.kind!r}, which plmx lacks. Choose from: {', '.join(POOLINGS)}."
      )


def pool(
  pooling: Pooling,
  states: Sequence[Float[Array, "B L D"]],
  segment_ids: Int[Array, "B L"],
  class_positions: Int[Array, "B"],
  params: Mapping[str, Any],
) -> Float[Array, "B D"]:
  """In float32. A mean counts special tokens and leaves out padding. `params` are the model's."""
  if pooling.kind not in _AVERAGED:
    vectors = class_states(states[-1], class_positions).astype(jnp.float32)
    if pooling.kind == "pooler":
      vectors = jnp.tanh(vectors @ params["pooler"]["kernel"] + params["pooler"]["bias"])
  else:
    layers, real = _AVERAGED[pooling.kind], (segment_ids > 0)[..., None]
    total = sum(jnp.where(real, states[n].astype(jnp.float32), 0).sum(1) for n in layers)
    vectors = total / (len(layers) * jnp.maximum(real.sum(1), 1))
  if pooling.normalize:
    vectors /= jnp.sqrt(jnp.maximum((vectors**2).sum(-1, keepdims=True), 1e-24))
  return vectors
