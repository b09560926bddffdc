"""What an int8 export loses: the scores of its own graph, beside those of the model."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from plmx.checkpoints.label_layer import in_own_units
from plmx.checkpoints.saved_model import SavedModel
from plmx.data.tables.records import Options
from plmx.errors import Error
from plmx.inference import evaluate
from plmx.inference.embedding import Packed
from plmx.inference.model import Model
from plmx.interop.signature import Computed, ModelInputs
from plmx.models.heads import HeadedModel, Outputs
from plmx.models.layers import RowKeys, Tokens
from plmx.models.pooling import Pooling

_UNCHANGING = ("examples", "documents", "bm25/", "per_label")


def _inputs(tokens: Tokens) -> ModelInputs:
  """In NumPy."""
  inputs = ModelInputs(tokens.ids, tokens.segment_ids, tokens.type_ids)
  if tokens.entities is None:
    return inputs
  vectors, positions = tokens.entities
  rows, slots = np.nonzero(positions)
  mask: Any = np.zeros_like(tokens.ids)
  by_token: Any = np.zeros((*mask.shape, vectors.shape[-1]), np.float32)
  mask[rows, positions[rows, slots]] = 1
  by_token[rows, positions[rows, slots]] = vectors[rows, slots]
  return inputs._replace(entity_mask=mask, entity_vectors=by_token)


class _Graph(HeadedModel):
  """Gives the outputs of an ONNX graph, in the shapes of the `original`."""

  original: HeadedModel
  graph: Computed

  def __call__(
    self, tokens: Tokens, class_positions: Int[Array, "B"], row_keys: RowKeys = None
  ) -> Outputs:
    original = self.original.clone(parent=None)
    shapes = jax.eval_shape(original.apply, self.variables, tokens, class_positions)

    def on_host(tokens: Tokens) -> Outputs:
      outputs = self.graph(_inputs(jax.device_get(tokens)))
      return {name: outputs[name] for name in shapes}

    return jax.pure_callback(on_host, shapes, tokens)


class _Exported(Model):
  """Reads, predicts and scores as the model does, but computes with its ONNX graph."""

  def __init__(self, saved: SavedModel, graph: Computed) -> None:
    super().__init__(in_own_units(saved))
    self.module = _Graph(self.config, self.head, self.module, graph)
    self._graph, self._texts_in_a_row = graph, 1

  def _vectors(self, pooling: Pooling, params: Any, batch: Packed) -> Float[Array, "B S D"]:
    return self._graph(_inputs(jax.device_get(batch.tokens)))["embedding"][:, None]


def own_dev_file(saved: SavedModel) -> str | None:
  """That of a run which `plmx evaluate` can score, if the file is still there."""
  path = saved.run_record and saved.run_record["data"].get("eval_path")
  can_be_scored = (saved.head.task or saved.pooling) and saved.head.kind != "conditional_span"
  return path if can_be_scored and isinstance(path, str) and os.path.isfile(path) else None


@dataclasses.dataclass
class Comparison:
  """Scores the model at once, so that a fault in the data shows before anything is written."""

  saved: SavedModel
  data: str
  encoding: str | None

  def __post_init__(self) -> None:
    if self.saved.head.kind == "conditional_span":
      raise Error("XLNet's span head cannot be scored through its graph. Leave out --data.")
    self._before = self._scores(Model(self.saved))

  def _scores(self, model: Model) -> dict[str, float]:
    request = evaluate.Request(
      source=self.saved.source,
      load=lambda: model,
      data=self.data,
      options=Options(encoding=self.encoding),
      changes={},
      pooling=None,
    )
    scores = evaluate.evaluate(None, request)
    return {name: value for name, value in scores.items() if not name.startswith(_UNCHANGING)}

  def with_graph(self, graph: Computed) -> dict[str, dict[str, float]]:
    after = self._scores(_Exported(self.saved, graph))
    return {
      name: {"float32": before, "int8": after[name], "change": after[name] - before}
      for name, before in self._before.items()
    }
