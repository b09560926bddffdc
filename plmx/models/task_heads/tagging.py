"""A logit for each token and label."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.models.encoder import Tokens
from plmx.models.layers import Linear
from plmx.models.task_heads import HeadedModel, Outputs, RowKeys


class Model(HeadedModel):
  def setup(self) -> None:
    super().setup()
    self.classifier = Linear(self.config, len(self.head.labels))

  def outputs(
    self,
    states: Float[Array, "B L D"],
    tokens: Tokens,
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Outputs:
    return {"logits": self.classifier(self.drop(states, row_keys, 0)).total().astype(jnp.float32)}
