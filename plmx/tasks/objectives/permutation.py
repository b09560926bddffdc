"""XLNet's permutation language modelling, with memory as training state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plmx import plugins
from plmx.config.defaults import Config
from plmx.data.pretraining.masking import MASKING
from plmx.data.pretraining.xlnet import (
  ContiguousRows,
  HeldOutRows,
  InstanceConfig,
  TokenKind,
  TokenStream,
)
from plmx.errors import Error
from plmx.kernels.xlnet import permutation_ranks
from plmx.models.config import ENCODERS
from plmx.models.heads import Head, PermutationLMModel
from plmx.models.layers import RowKeys, Tokens
from plmx.models.xlnet import Memory, Order
from plmx.tasks.base import Batch, Context, Output, Parameters, Tree
from plmx.tasks.corpora import EVAL_SEED, Corpora
from plmx.tasks.objectives.common import fit_batch_to_sample, refuse_settings, score_words
from plmx.tasks.text import TextTask

_EARLIER = "earlier_"


def _recipe(data: Config) -> InstanceConfig:
  """Also fills in the settings that follow from the length."""
  data.reuse_len = data.reuse_len or data.seq_len // 2
  if data.memory_len is None:
    data.memory_len = data.seq_len * 3 // 4
  data.permutation_len = data.permutation_len or min(data.reuse_len, data.seq_len - data.reuse_len)
  return InstanceConfig(
    seq_len=data.seq_len,
    reuse_len=data.reuse_len,
    memory_len=data.memory_len,
    permutation_len=data.permutation_len,
    num_predictions=data.max_predictions or round(data.mask_rate * data.seq_len),
    masking=plugins.load("data.masking", data.masking, MASKING),
  )


def _check_mix(config: Config) -> None:
  encoder = config.model.encoder
  if encoder in ENCODERS and ENCODERS[encoder].positions.relative != "projected":
    raise Error(
      f"task.objective=permutation needs two-stream attention, which model.encoder={encoder} "
      "lacks. Set model.encoder=xlnet, or task.objective=masked."
    )
  if config.data.pairs != "next_sentence":
    raise Error(
      f"task.objective=permutation lays out its own pairs, whose B follows A or is random, but "
      f"data.pairs is {config.data.pairs}. Set data.pairs=next_sentence, or task.objective=masked."
    )


def model_inputs(rows: Batch, reuse_len: int) -> tuple[Tokens, Order]:
  """Turns the host's kinds and ranks into who sees whom."""
  ids = rows["ids"]
  places = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
  ranks = permutation_ranks(rows["kinds"] == int(TokenKind.CONTEXT), rows["ranks"], reuse_len)
  targets = rows.get("target_positions", places[:, :0])
  order = Order(ranks, targets, rows.get("is_reversed", jnp.zeros(1, bool)))
  return Tokens(ids, rows["type_ids"], jnp.ones_like(ids), places), order


class PermutationLM(TextTask):
  def __init__(self, config: Config) -> None:
    unused = dict.fromkeys(("task.teacher", "data.first_batch_size", "data.first_mask_rate"))
    refuse_settings(config, unused)
    super().__init__(config)
    _check_mix(config)
    data = config.data
    self.recipe = recipe = _recipe(data)
    self.corpora = corpora = Corpora(config, self.given_tokenizer)
    train, held_out = ([TokenStream(d) for d in part] for part in (corpora.train, corpora.held_out))
    fit_batch_to_sample(config, len(train[0]) // recipe.shortest_slice)
    self._rows = ContiguousRows(
      train,
      corpora.weights,
      recipe,
      batch_size=config.batch_size,
      bidirectional=data.bidirectional,
      seed=config.seed,
    )
    self._held_out = HeldOutRows(
      held_out, corpora.held_out_weights, recipe, data.eval_rows, EVAL_SEED
    )
    self.use_tokenizer(corpora.tokenizer, corpora.tokenizer.layout(2))
    self.train_rows, self.eval_rows = self._rows.rows_per_epoch, self._held_out.num_rows
    self.flops_per_row = self._flops()

  def _flops(self) -> float:
    """Of the matrix products, forward and backward. Position terms are not counted."""
    cfg, recipe = self.encoder_config, self.recipe
    queries, keys = recipe.seq_len + recipe.num_predictions, recipe.seq_len + recipe.memory_len
    layer = 2 * queries * (cfg.hidden_size + cfg.mlp_size + keys) + 2 * keys * cfg.hidden_size
    return (
      6.0 * cfg.hidden_size * (cfg.num_layers * layer + recipe.num_predictions * cfg.vocab_size)
    )

  @property
  def module(self) -> PermutationLMModel:
    return PermutationLMModel(self.encoder_config, self.head)

  @property
  def head(self) -> Head:
    return Head("permutation_lm")

  def init(self, key: PRNGKeyArray) -> Parameters:
    inputs = model_inputs(self.batch(0, np.arange(1)), self.recipe.reuse_len)
    return Parameters(self.module.init(key, *inputs, method="predict")["params"])

  def _no_memory(self, rows: int) -> Memory | None:
    """Zeros, which are attended to, as in the authors' code."""
    cfg, length = self.encoder_config, self.recipe.memory_len
    shape = (rows, length, cfg.hidden_size)
    return [jnp.zeros(shape, cfg.dtype) for _ in range(cfg.num_layers)] if length else None

  def init_carry(self) -> Tree:
    return self._no_memory(self.config.batch_size)

  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    return self._rows.rows(step, rows)

  def eval_batch(self, rows: Int[np.ndarray, "B"]) -> Batch:
    return self._held_out.rows(rows)

  def weights(self, batch: Batch) -> Mapping[str, Float[Array, "B"]]:
    return dict.fromkeys(("plm_loss", "plm_accuracy"), batch["is_target"].sum(1))

  def _apply(self, params: Tree, rows: Batch, memory: Memory | None, keys: RowKeys = None) -> Any:
    reuse_len = self.recipe.reuse_len
    inputs = *model_inputs(rows, reuse_len), memory, keys, reuse_len
    return self.module.apply({"params": params}, *inputs, method="predict")

  def _own_memory(self, params: Tree, batch: Batch) -> Memory | None:
    """An evaluation row's memory, from reading the parts before it."""
    empty = self._no_memory(len(batch["ids"]))
    if empty is None:
      return None
    earlier = {
      name.removeprefix(_EARLIER): parts.swapaxes(0, 1)
      for name, parts in batch.items()
      if name.startswith(_EARLIER)
    }
    return jax.lax.scan(
      lambda memory, part: (self._apply(params, part, memory).memory, None), empty, earlier
    )[0]

  def forward(self, params: Tree, batch: Batch, context: Context) -> Output:
    if context.training:
      result = self._apply(params, batch, context.carry, batch["keys"])
    else:
      result = self._apply(params, batch, self._own_memory(params, batch))
    targets = jnp.take_along_axis(batch["ids"], batch["target_positions"], axis=1)
    loss, right = score_words(result.logits, targets, batch["is_target"], self.tokenizer.vocab_size)
    return Output({"plm_loss": loss}, {"plm_accuracy": right}, carry=result.memory)

  def fingerprints(self) -> Mapping[str, str]:
    return {**super().fingerprints(), **self.corpora.fingerprints()}

  def describe(self, batch: Batch) -> list[dict[str, Any]]:
    """`⟦n:piece⟧` is the n-th token in the order; `sees` lists the numbered ones that it sees."""
    described, reuse_len = [], self.recipe.reuse_len
    all_ranks = np.asarray(model_inputs(batch, reuse_len)[1].ranks)
    for row, ranks in enumerate(all_ranks):
      pieces, kinds = self.tokenizer.pieces(batch["ids"][row]), batch["kinds"][row]
      ordered = [int(i) for i in np.argsort(ranks) if kinds[i] != TokenKind.CONTEXT]
      order = [
        {
          "position": i,
          "piece": pieces[i],
          "predicted": bool(kinds[i] == TokenKind.TARGET),
          "sees": f"memory, {'reused' if i < reuse_len else 'all'} context"
          + (f", the first {earlier} in the order" if earlier else ""),
        }
        for earlier, i in enumerate(ordered)
      ]
      for number, i in enumerate(ordered, start=1):
        pieces[i] = f"⟦{number}:{pieces[i]}⟧"
      described.append(
        {
          "text": " ".join([*pieces[:reuse_len], "‖", *pieces[reuse_len:]]),
          "reversed": bool(batch["is_reversed"][row]),
          "predicted": int(batch["is_target"][row].sum()),
          "order": order,
        }
      )
    return described
