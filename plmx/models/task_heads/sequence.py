"""A logit for each label, from the class token through the pooler."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.models.encoder import Tokens
from plmx.models.heads import pick
from plmx.models.layers import Linear
from plmx.models.task_heads import HeadedModel, Outputs, RowKeys


class Model(HeadedModel):
  """With the option `summary_dropout` it drops out twice, as RoBERTa does. With `unbiased` the
  last bias is unused, and stays 0.
  """

  def setup(self) -> None:
    super().setup()
    self.pooler = Linear(self.config, self.config.hidden_size)
    self.classifier = Linear(self.config, len(self.head.labels) or 1)

  def outputs(
    self,
    states: Float[Array, "B L D"],
    tokens: Tokens,
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Outputs:
    summary = pick(states, class_positions[:, None])
    if self.head.options.get("summary_dropout"):
      summary = self.drop(summary, row_keys, 0)
    pooled = self.drop(jnp.tanh(self.pooler(summary).total()), row_keys, 1)
    product = self.classifier(pooled[:, 0])
    logits = product.unbiased if self.head.options.get("unbiased") else product.total()
    return {"logits": logits.astype(jnp.float32)}
