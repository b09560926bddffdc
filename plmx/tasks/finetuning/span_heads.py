"""BERT's and XLNet's ways to score spans, behind one signature.

Each gives a row's `loss`, its K likeliest `starts`, the `span_scores` and `probabilities` of each
of those with every end, and `null`, which is high if the row holds no answer. `bounds` are the
log-probabilities of the start and the end that the loss reads.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from plmx.kernels.attention import MASK_VALUE
from plmx.models import heads
from plmx.models.heads import Outputs
from plmx.models.layers import RowKeys, Tokens

_INDEPENDENT_STARTS = 20


class SpanInputs(NamedTuple):
  tokens: Tokens
  class_positions: Int[Array, "B"]
  keys: RowKeys
  allowed: Bool[Array, "B L"]  # The passage and the class token.
  may_start: Bool[Array, "B L"]
  gold: Int[Array, "B 2"]


def _log_softmax(
  logits: Float[Array, "... L"], mask: Bool[Array, "... L"]
) -> Float[Array, "... L"]:
  return jax.nn.log_softmax(jnp.where(mask, logits, MASK_VALUE))


def _at(values: Float[Array, "B L"], positions: Int[Array, "B K"]) -> Float[Array, "B K"]:
  return jnp.take_along_axis(values, positions, axis=1)


def _top_starts(logits: Float[Array, "B L"], inputs: SpanInputs, count: int) -> Int[Array, "B K"]:
  return jax.lax.top_k(
    jnp.where(inputs.may_start, logits, MASK_VALUE), min(count, logits.shape[1])
  )[1]


def _independent(module: Any, inputs: SpanInputs) -> Outputs:
  """Spans are ranked by raw logits, which compare across windows as probabilities do not."""
  outputs, classes = module(*inputs[:3]), inputs.class_positions[:, None]
  logits = outputs["start_logits"], outputs["end_logits"]
  # Unlike in BERT's code padding is masked, so that the loss does not depend on the bucket.
  first, last = (_log_softmax(x, inputs.tokens.segment_ids > 0) for x in logits)
  chances = [jnp.exp(_log_softmax(x, inputs.allowed)) for x in logits]
  starts = _top_starts(logits[0], inputs, _INDEPENDENT_STARTS)
  return {
    "loss": -(_at(first, inputs.gold[:, :1]) + _at(last, inputs.gold[:, 1:]))[:, 0] / 2,
    "bounds": jnp.stack([first, last], 1),
    "starts": starts,
    "span_scores": _at(logits[0], starts)[..., None] + logits[1][:, None],
    "probabilities": _at(chances[0], starts)[..., None] * chances[1][:, None],
    "null": _at(logits[0] + logits[1], classes)[:, 0],
  }


def _conditional(module: Any, inputs: SpanInputs) -> Outputs:
  states, allowed = module.states(inputs.tokens, inputs.keys)[-1], inputs.allowed
  first = _log_softmax(module.start_logits(states), allowed)
  null = module.null_logit(states, jnp.exp(first), inputs.class_positions, inputs.keys)

  def ends_after(starts: Int[Array, "B K"]) -> Float[Array, "B K L"]:
    return _log_softmax(module.end_logits(states, starts), allowed[:, None])

  start, end = inputs.gold[:, :1], inputs.gold[:, 1:]
  last = ends_after(start)[:, 0]
  likelihood = (_at(first, start) + _at(last, end))[:, 0]
  null_loss = optax.sigmoid_binary_cross_entropy(null, start[:, 0] == inputs.class_positions)
  starts = _top_starts(first, inputs, heads.TOP_STARTS)
  span_scores = _at(first, starts)[..., None] + ends_after(starts)
  return {
    "loss": (null_loss - likelihood) / 2,
    "bounds": jnp.stack([first, last], 1),
    "starts": starts,
    "span_scores": span_scores,
    "probabilities": jnp.exp(span_scores),
    "null": null,
  }


RUN = {"span": _independent, "conditional_span": _conditional}
