"""A logit for each label, from the class token through the pooler."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.models.encoder import Tokens
from plmx.models.heads import pick
from plmx.models.layers import Linear
from plmx.models.task_heads import Head, HeadedModel, Outputs, RowKeys

SCALE = "scale"  # A head's option: the mean and standard deviation of the scores it was trained on.


def scale_of(head: Head) -> tuple[float, float]:
  mean, deviation = head.options.get(SCALE, (0.0, 1.0))
  return mean, deviation


class Model(HeadedModel):
  """With the option `summary_dropout` it drops out twice, as RoBERTa does. With `unbiased` the
  last bias is unused, and stays 0. With `scale` the last layer's output is a standard score.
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
    logits = logits.astype(jnp.float32)
    if SCALE in self.head.options:
      mean, deviation = scale_of(self.head)
      logits = logits * deviation + mean
    return {"logits": logits}
