"""An encoder with one head: a network for each `Head.kind`, for training and loading alike."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plmx.errors import Error, suggestion
from plmx.kernels.attention import MASK_VALUE
from plmx.kernels.dropout import dropout, fold_in
from plmx.kernels.mesh import shard_by_row
from plmx.models import xlnet
from plmx.models.config import EncoderConfig
from plmx.models.encoder import example_tokens, make_encoder
from plmx.models.layers import Linear, Logits, Norm, RowKeys, Tokens, gelu, multiply

Outputs = dict[str, Float[Array, "B ..."]]  # Float32, under the names that exports give them.
LABEL_LAYER = "classifier"  # The layer whose outputs are a head's `labels`.
TRAINED_HERE = "labels_by_name"  # A head's option. Other people's heads also go by their numbers.
SCALE = "scale"  # A head's option: the mean and standard deviation of the scores it was trained on.
TOP_STARTS = 5  # Those for which the conditional span head scores ends.
# By `model.head_layout`. ONNX has erf, but not the erfc of JAX's own GELU.
_POOLER_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
  "bert": jnp.tanh,
  "distilbert": jax.nn.relu,
  "electra": lambda x: x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2,
}
_HEAD_STREAM = 2**31  # Beyond any position, which is what the encoder folds into a row's key.


@dataclasses.dataclass(frozen=True)
class Head:
  """What a model ends in."""

  kind: str
  labels: tuple[str, ...] = ()
  task: str | None = None  # The `task.kind` that says what the outputs mean.
  options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # JSON values.


def scale_of(head: Head) -> tuple[float, float]:
  mean, deviation = head.options.get(SCALE, (0.0, 1.0))
  return mean, deviation


def pick(states: Float[Array, "B L D"], positions: Int[Array, "B P"]) -> Float[Array, "B P D"]:
  return shard_by_row(jnp.take_along_axis(states, positions[..., None], axis=1, mode="clip"))


def class_states(
  states: Float[Array, "B L D"], class_positions: Int[Array, "B"]
) -> Float[Array, "B D"]:
  return pick(states, class_positions[:, None])[:, 0]


class Encoded(NamedTuple):
  """What a head reads."""

  states: Float[Array, "B L D"]  # The last layer's.
  tokens: Tokens
  class_positions: Int[Array, "B"]
  row_keys: RowKeys = None


class HeadedModel(nn.Module):
  """The encoder alone. A subclass adds its layers in `setup`, and overrides `outputs`."""

  config: EncoderConfig
  head: Head

  def setup(self) -> None:
    self.encoder = make_encoder(self.config)

  def __call__(
    self, tokens: Tokens, class_positions: Int[Array, "B"], row_keys: RowKeys = None
  ) -> Outputs:
    states = self.states(tokens, row_keys)[-1]
    return self.outputs(Encoded(states, tokens, class_positions, row_keys))

  def states(self, tokens: Tokens, row_keys: RowKeys = None) -> list[Float[Array, "B L D"]]:
    """The embeddings, then each layer's output."""
    return self.encoder(tokens, row_keys)

  def outputs(self, encoded: Encoded) -> Outputs:
    return {"last_hidden_state": encoded.states.astype(jnp.float32)}

  def drop(self, x: Float[Array, "B N D"], row_keys: RowKeys, site: int) -> Float[Array, "B N D"]:
    """Dropout in the head. Each `site` has a mask of its own."""
    if row_keys is None:
      return x
    seeds = fold_in(fold_in(row_keys, _HEAD_STREAM + site)[:, None], jnp.arange(x.shape[1]))
    return dropout(x, self.config.dropout, seeds)


def _transform(config: EncoderConfig, x: Float[Array, "B P D"]) -> Float[Array, "B P W"]:
  """A dense layer, GELU and a norm, whose weights join the calling module."""
  dense = Linear(config, config.embedding_width, config.block.biases, name="transform")
  return Norm(config, name="norm")(gelu(config, dense(x)))


class VocabularyHead(nn.Module):
  """Logits over the vocabulary. The matrix is the token embeddings; the bias is its own."""

  config: EncoderConfig
  transforms: bool  # Whether a dense layer and a norm come first.

  @nn.compact
  def __call__(self, x: Float[Array, "B P D"], token_embeddings: Float[Array, "V W"]) -> Logits:
    cfg = self.config
    if self.transforms:
      x = _transform(cfg, x)
    bias = self.param("bias", nn.initializers.zeros, (cfg.vocab_size,))
    return Logits(shard_by_row(multiply(x, token_embeddings.astype(cfg.dtype).T)), bias)


class HeadTransform(nn.Module):
  """What `model.head_layout` puts at the start of every head, if anything.

  As a head's `mlm_head`, it starts from the pretrained weights of the vocabulary head's transform.
  """

  config: EncoderConfig

  @nn.compact
  def __call__(self, x: Float[Array, "B P D"]) -> Float[Array, "B P W"]:
    return x if self.config.block.head_layout in _POOLER_ACTIVATIONS else _transform(self.config, x)


class LMOutput(NamedTuple):
  """What a language model predicts at its targets. Each fills the fields that it has."""

  states: Float[Array, "B L D"]
  logits: Logits
  pooled: Float[Array, "B D"] | None = None
  pair_logits: Float[Array, "B C"] | None = None
  memory: xlnet.Memory | None = None
  extra: Any = None  # From a head that a subclass adds.

  @property
  def word_logits(self) -> Float[Array, "B P V"]:
    return self.logits.total()


class MaskedLMModel(HeadedModel):
  """The head's `labels`, if any, are the classes of a pair of segments."""

  def setup(self) -> None:
    super().setup()
    self.mlm_head = VocabularyHead(self.config, transforms=True)
    self.pooler = Linear(self.config, self.config.hidden_size)
    self.pair_head = Linear(self.config, len(self.head.labels))

  def predict(self, encoded: Encoded, positions: Int[Array, "#B P"] | None = None) -> LMOutput:
    """At `positions`, or else at every token."""
    states = encoded.states
    targets = states if positions is None else pick(states, positions)
    logits = self.mlm_head(targets, self.encoder.embeddings.token_embeddings)
    if not self.head.labels:
      return LMOutput(states, logits)
    pooled = jnp.tanh(self.pooler(class_states(states, encoded.class_positions)).total())
    return LMOutput(states, logits, pooled, self.pair_head(pooled).total().astype(jnp.float32))

  def mask_logits(self, tokens: Tokens, positions: Int[Array, "B P"]) -> Float[Array, "B P V"]:
    states = pick(self.states(tokens)[-1], positions)
    return self.mlm_head(states, self.encoder.embeddings.token_embeddings).total()

  def outputs(self, encoded: Encoded) -> Outputs:
    found = self.predict(encoded)
    if found.pair_logits is None:
      return {"logits": found.word_logits}
    return {"logits": found.word_logits, "pair_logits": found.pair_logits}


class PretrainingModel(MaskedLMModel):
  """The same network, called as pretraining calls it: for the targets alone."""

  def __call__(  # type: ignore[override]
    self,
    tokens: Tokens,
    target_positions: Int[Array, "B P"],
    class_positions: Int[Array, "B"],
    row_keys: RowKeys = None,
  ) -> LMOutput:
    states = self.states(tokens, row_keys)[-1]
    return self.predict(Encoded(states, tokens, class_positions), target_positions)


class PermutationLMModel(HeadedModel):
  """XLNet's language model (arXiv 1906.08237)."""

  def setup(self) -> None:
    super().setup()
    self.lm_head = VocabularyHead(self.config, transforms=False)

  def predict(
    self,
    tokens: Tokens,
    order: xlnet.Order,
    memory: xlnet.Memory | None = None,
    row_keys: RowKeys = None,
    reuse_length: int = 0,
  ) -> LMOutput:
    """From the query stream. The new memory is for the row that starts `reuse_length` later."""
    length = tokens.ids.shape[1]
    *layer_inputs, last = self.encoder(tokens, row_keys, order, memory)
    logits = self.lm_head(last[:, length:], self.encoder.embeddings.token_embeddings)
    if memory:
      memory = xlnet.next_memory(memory, layer_inputs, reuse_length)
    return LMOutput(last[:, :length], logits, memory=memory)

  def mask_logits(self, tokens: Tokens, positions: Int[Array, "B P"]) -> Float[Array, "B P V"]:
    """Each of the positions is predicted from the tokens that are at none of them."""
    ranks = jnp.zeros_like(tokens.ids).at[jnp.arange(len(positions))[:, None], positions].set(1)
    return self.predict(tokens, xlnet.Order(ranks, positions, jnp.zeros(1, bool))).word_logits

  def outputs(self, encoded: Encoded) -> Outputs:
    """From the content stream, as in transformers when it is given no targets."""
    logits = self.lm_head(encoded.states, self.encoder.embeddings.token_embeddings)
    return {"logits": logits.total()}


class SequenceClassifier(HeadedModel):
  """A logit for each label, from a summary of the text that `model.head_layout` describes.

  With the option `summary_dropout` it drops out twice, as RoBERTa does. With `unbiased` the last
  bias is unused, and stays 0. With `scale` the last layer's output is a standard score.
  """

  def setup(self) -> None:
    super().setup()
    self.pooler = Linear(self.config, self.config.hidden_size)
    self.mlm_head = HeadTransform(self.config)
    self.classifier = Linear(self.config, len(self.head.labels) or 1)

  def outputs(self, encoded: Encoded) -> Outputs:
    layout, states = self.config.block.head_layout, encoded.states
    if layout == "modernbert":
      is_real = (encoded.tokens.segment_ids > 0)[..., None]
      total = jnp.where(is_real, states.astype(jnp.float32), 0).sum(1, keepdims=True)
      summary = (total / jnp.maximum(is_real.sum(1, keepdims=True), 1)).astype(states.dtype)
    else:
      summary = pick(states, encoded.class_positions[:, None])
    if self.head.options.get("summary_dropout"):
      summary = self.drop(summary, encoded.row_keys, 0)
    if layout in _POOLER_ACTIVATIONS:
      summary = _POOLER_ACTIVATIONS[layout](self.pooler(summary).total())
    product = self.classifier(self.drop(self.mlm_head(summary), encoded.row_keys, 1)[:, 0])
    logits = product.unbiased if self.head.options.get("unbiased") else product.total()
    logits = logits.astype(jnp.float32)
    if SCALE in self.head.options:
      mean, deviation = scale_of(self.head)
      logits = logits * deviation + mean
    return {"logits": logits}


class TokenClassifier(HeadedModel):
  def setup(self) -> None:
    super().setup()
    self.mlm_head = HeadTransform(self.config)
    self.classifier = Linear(self.config, len(self.head.labels))

  def outputs(self, encoded: Encoded) -> Outputs:
    states = self.drop(self.mlm_head(encoded.states), encoded.row_keys, 0)
    return {"logits": self.classifier(states).total().astype(jnp.float32)}


class SpanModel(HeadedModel):
  """For each token, the logits that an answer starts and ends there. Padding is not masked."""

  def setup(self) -> None:
    super().setup()
    self.mlm_head = HeadTransform(self.config)
    self.span_head = Linear(self.config, 2)

  def outputs(self, encoded: Encoded) -> Outputs:
    logits = self.span_head(self.mlm_head(encoded.states)).total().astype(jnp.float32)
    return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}


class ConditionalSpanModel(HeadedModel):
  """XLNet's span head: ends depend on the start, and a logit means no answer."""

  def setup(self) -> None:
    super().setup()
    cfg = self.config
    self.start_head = Linear(cfg, 1)
    self.end_hidden = Linear(cfg, cfg.hidden_size)
    self.end_norm = Norm(cfg)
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

  def outputs(self, encoded: Encoded) -> Outputs:
    """`end_logits` has a row for each of the passage's likeliest starts, which `starts` lists."""
    states, tokens, class_positions, row_keys = encoded
    logits, places = self.start_logits(states), jnp.arange(states.shape[1])
    # The first segment is the passage and one separator.
    size = ((tokens.type_ids == 0) & (tokens.segment_ids > 0)).sum(1, keepdims=True) - 1
    allowed = (places < size) | (places == class_positions[:, None])
    probabilities = jax.nn.softmax(jnp.where(allowed, logits, MASK_VALUE))
    starts, left = [], jnp.where(places < size, logits, MASK_VALUE)
    for _ in range(TOP_STARTS):  # Not top_k, which needs a row to be that long.
      starts.append(left.argmax(1))
      left = jnp.where(places == starts[-1][:, None], MASK_VALUE, left)
    return {
      "start_logits": logits,
      "starts": jnp.stack(starts, axis=1).astype(jnp.float32),
      "end_logits": self.end_logits(states, jnp.stack(starts, axis=1)),
      "null_logit": self.null_logit(states, probabilities, class_positions, row_keys),
    }


# By `Head.kind`, which is read from files, and so must never name code to run.
HEADS: dict[str, type[HeadedModel]] = {
  "none": HeadedModel,
  "masked_lm": MaskedLMModel,
  "permutation_lm": PermutationLMModel,
  "sequence": SequenceClassifier,
  "choice": SequenceClassifier,  # Each choice is a row, and gets one logit.
  "tagging": TokenClassifier,
  "span": SpanModel,
  "conditional_span": ConditionalSpanModel,
}


def module_for(config: EncoderConfig, head: Head) -> HeadedModel:
  if head.kind not in HEADS:
    raise Error(
      f"The model's head is {head.kind!r}, which this plmx does not have. "
      f"{suggestion(head.kind, HEADS)}"
    )
  return HEADS[head.kind](config, head)


def new_params(module: HeadedModel, key: PRNGKeyArray) -> dict[str, Any]:
  return dict(module.init(key, example_tokens(), jnp.zeros(1, jnp.int32))["params"])


@functools.lru_cache(maxsize=16)  # Loading asks twice, and tracing a deep model takes seconds.
def _shapes(config: EncoderConfig, head: Head) -> dict[str, Any]:
  return jax.eval_shape(lambda: new_params(module_for(config, head), jax.random.key(0)))


def param_shapes(module: HeadedModel) -> dict[str, Any]:
  return jax.tree.map(lambda leaf: leaf, _shapes(module.config, module.head))  # A copy.
