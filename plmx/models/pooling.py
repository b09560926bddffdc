"""From an encoder's states to one vector for each text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.config.keys.promcse import POOLINGS
from plmx.errors import Error
from plmx.models.heads import class_states

# The states that each mean takes, where 0 is the embeddings and 1 the first layer's output.
_AVERAGED = {"mean": (-1,), "first_last_mean": (1, -1), "embedding_last_mean": (0, -1)}


class Pooling(NamedTuple):
  kind: str = "mean"
  normalize: bool = False
  max_length: int | None = None  # Where the model's makers cut a text before they embed it.
  prompts: tuple[tuple[str, str], ...] = ()  # Words to put before a text, each after its name.
  default_prompt_name: str | None = None
  dimensions: int | None = None  # How many of a vector's numbers are kept, after `normalize`.
  renormalize: bool = False  # Whether those that are kept are scaled to length 1.
  similarity: str = "cosine"  # What a search ranks by.

  def check(self) -> None:
    if self.kind not in POOLINGS:
      raise Error(
        f"The pooling is {self.kind!r}, which plmx lacks. Choose from: {', '.join(POOLINGS)}."
      )

  def prompt(self, name: str | None = None) -> str:
    """The one with this name, or else the default. `query` and `document` may be empty."""
    prompts = {"query": "", "document": self.search_prompts[1], **dict(self.prompts)}
    if name is not None and name not in prompts:
      raise Error(f"The model has no prompt named {name!r}. Choose from: {', '.join(prompts)}.")
    return prompts.get(name or self.default_prompt_name or "", "")

  @property
  def search_prompts(self) -> tuple[str, str]:
    """Those of a query and of a document."""
    prompts = dict(self.prompts)
    documents = (prompts[name] for name in ("document", "passage", "corpus") if name in prompts)
    return prompts.get("query", ""), next(documents, "")

  def within(self, longest: int | None) -> "Pooling":
    """For an encoder that takes no more than `longest` tokens."""
    return self._replace(max_length=min(filter(None, (self.max_length, longest)), default=None))

  def width(self, hidden_size: int) -> int:
    return min(self.dimensions or hidden_size, hidden_size)


def unit(vectors: Float[Array, "*N D"]) -> Float[Array, "*N D"]:
  return vectors / jnp.sqrt(jnp.maximum((vectors**2).sum(-1, keepdims=True), 1e-24))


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
    vectors = unit(vectors)
  vectors = vectors[:, : pooling.dimensions]
  return unit(vectors) if pooling.renormalize else vectors
