"""The encoder alone."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.models.encoder import Tokens
from plmx.models.task_heads import HeadedModel, Outputs, RowKeys


class Model(HeadedModel):
  def outputs(
    self,
    states: Float[Array, "B L D"],
    tokens: Tokens,
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Outputs:
    return {"last_hidden_state": states.astype(jnp.float32)}
