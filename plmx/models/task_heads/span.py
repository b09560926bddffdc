"""For each token, the logits that an answer starts and ends there. Padding is not masked."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.models.encoder import Tokens
from plmx.models.layers import Linear
from plmx.models.task_heads import HeadedModel, Outputs, RowKeys


class Model(HeadedModel):
  def setup(self) -> None:
    super().setup()
    self.span_head = Linear(self.config, 2)

  def outputs(
    self,
    states: Float[Array, "B L D"],
    tokens: Tokens,
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Outputs:
    logits = self.span_head(states).total().astype(jnp.float32)
    return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}
