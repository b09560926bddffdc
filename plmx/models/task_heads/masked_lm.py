"""Logits over the vocabulary. The `labels`, if any, are the classes of a pair of segments."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.models.encoder import Tokens
from plmx.models.heads import MaskedLMHead, class_states
from plmx.models.layers import Linear
from plmx.models.task_heads import HeadedModel, Outputs, RowKeys


class Model(HeadedModel):
  def setup(self) -> None:
    super().setup()
    self.mlm_head = MaskedLMHead(self.config)
    self.pooler = Linear(self.config, self.config.hidden_size)
    self.pair_head = Linear(self.config, len(self.head.labels))

  def word_logits(self, states: Float[Array, "B P D"]) -> Float[Array, "B P V"]:
    return self.mlm_head(states, self.encoder.embeddings.words).total()

  def mask_logits(self, tokens: Tokens, positions: Int[Array, "P"]) -> Float[Array, "B P V"]:
    return self.word_logits(self.states(tokens)[-1][:, positions])

  def outputs(
    self,
    states: Float[Array, "B L D"],
    tokens: Tokens,
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Outputs:
    logits = {"logits": self.word_logits(states)}
    if not self.head.labels:
      return logits
    pooled = jnp.tanh(self.pooler(class_states(states, class_positions)).total())
    return logits | {"pair_logits": self.pair_head(pooled).total().astype(jnp.float32)}
