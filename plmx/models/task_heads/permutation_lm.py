"""XLNet's logits over the vocabulary."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.models.encoder import Tokens
from plmx.models.task_heads import HeadedModel, Outputs, RowKeys
from plmx.models.two_stream import Order, TiedOutput


class Model(HeadedModel):
  def setup(self) -> None:
    super().setup()
    self.lm_head = TiedOutput(self.config)

  def mask_logits(self, tokens: Tokens, positions: Int[Array, "P"]) -> Float[Array, "1 P V"]:
    """For one row. The query stream predicts each position from the tokens at all the others."""
    times = jnp.zeros_like(tokens.ids).at[:, positions].set(1)
    states = self.encoder.stack(tokens, None, Order(times, positions[None], jnp.zeros(1, bool)))
    return self.lm_head(states[-1][:, times.shape[1] :], self.encoder.embeddings.words).total()

  def outputs(
    self,
    states: Float[Array, "B L D"],
    tokens: Tokens,
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Outputs:
    """From the content stream, as in transformers when it is given no targets."""
    return {"logits": self.lm_head(states, self.encoder.embeddings.words).total()}
