"""XLNet's span head (arXiv 1906.08237): ends depend on the start, and a logit means no answer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.kernels.attention import NEVER
from plmx.models.encoder import Tokens
from plmx.models.heads import pick
from plmx.models.layers import Linear, Norm
from plmx.models.task_heads import HeadedModel, Outputs, RowKeys

TOP_STARTS = 5


class Model(HeadedModel):
  def setup(self) -> None:
    super().setup()
    cfg = self.config
    self.start_head = Linear(cfg, 1)
    self.end_hidden, self.end_norm = Linear(cfg, cfg.hidden_size), Norm(cfg)
    self.end_head = Linear(cfg, 1)
    self.null_hidden = Linear(cfg, cfg.hidden_size)
    self.null_head = nn.Dense(1, use_bias=False, dtype=cfg.dtype, kernel_init=cfg.weight_init)

  def start_logits(self, states: Float[Array, "B L D"]) -> Float[Array, "B L"]:
    return self.start_head(states).total()[..., 0].astype(jnp.float32)

  def end_logits(
    self, states: Float[Array, "B L D"], starts: Int[Array, "B K"]
  ) -> Float[Array, "B K L"]:
    def after(start: Int[Array, "B 1"]) -> Float[Array, "B L"]:
      pairs = jnp.concatenate([states, jnp.zeros_like(states) + pick(states, start)], axis=-1)
      return self.end_head(self.end_norm(jnp.tanh(self.end_hidden(pairs).total()))).total()[..., 0]

    logits = [after(starts[:, n : n + 1]) for n in range(starts.shape[1])]
    return jnp.stack(logits, axis=1).astype(jnp.float32)

  def null_logit(
    self,
    states: Float[Array, "B L D"],
    start_probabilities: Float[Array, "B L"],
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Float[Array, "B"]:
    expected = (start_probabilities[..., None] * states).sum(1, keepdims=True).astype(states.dtype)
    both = jnp.concatenate([expected, pick(states, class_positions[:, None])], axis=-1)
    hidden = self.drop(jnp.tanh(self.null_hidden(both).total()), row_keys, 0)
    return self.null_head(hidden)[:, 0, 0].astype(jnp.float32)

  def outputs(
    self,
    states: Float[Array, "B L D"],
    tokens: Tokens,
    class_positions: Int[Array, "B"],
    row_keys: RowKeys,
  ) -> Outputs:
    """`end_logits` has a row for each of the passage's likeliest starts, which `starts` lists."""
    logits, places = self.start_logits(states), jnp.arange(states.shape[1])
    # The first segment is the passage and one separator.
    size = ((tokens.type_ids == 0) & (tokens.segment_ids > 0)).sum(1, keepdims=True) - 1
    allowed = (places < size) | (places == class_positions[:, None])
    probabilities = jax.nn.softmax(jnp.where(allowed, logits, NEVER))
    starts, left = [], jnp.where(places < size, logits, NEVER)
    for _ in range(TOP_STARTS):  # Not top_k, which needs a row to be that long.
      starts.append(left.argmax(1))
      left = jnp.where(places == starts[-1][:, None], NEVER, left)
    return {
      "start_logits": logits,
      "starts": jnp.stack(starts, axis=1).astype(jnp.float32),
      "end_logits": self.end_logits(states, jnp.stack(starts, axis=1)),
      "null_logit": self.null_logit(states, probabilities, class_positions, row_keys),
    }
