"""Sentence embeddings by contrast: SimCSE (arXiv 2104.08821), and with prompts PromCSE."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plmx import log
from plmx.data.buckets import Epochs, choose_lengths, padded_lengths
from plmx.data.embeddings.benchmark import Benchmark, Plot
from plmx.data.embeddings.views import rows_of
from plmx.data.random import RowRandom
from plmx.data.task_rows import tokenize
from plmx.errors import Error
from plmx.kernels.dropout import fold_in
from plmx.models.encoder import Encoder
from plmx.models.layers import Linear
from plmx.models.pooling import Pooling, pool
from plmx.tasks.base import Batch, Context, Output, Parameters, Tree
from plmx.tasks.contrastive_data import load_data
from plmx.tasks.contrastive_losses import anchor_losses, find_negatives
from plmx.tasks.text import TOKEN_INPUTS, TextTask, tokens_of

_INPUTS = (*TOKEN_INPUTS, "class_positions")
_THROUGH_POOLER = ("cls", "pooler")  # In training.


class Contrastive(TextTask):
  def __init__(self, config: Any) -> None:
    super().__init__(config)
    data, task = config.data, config.task
    self._data = load_data(config, self.given_tokenizer)
    self.use_tokenizer(self._data.tokenizer, self._data.tokenizer.layout(1))
    self._settle(len(self._data.views))
    views = [rows_of(view, self.tokenizer, data.seq_len) for view in self._data.views]
    if cut := sum((v.spans.stops[:, 0] < v.pieces.stops).sum() for v in views):
      log.info(f"{cut:,} texts are cut to {data.seq_len} tokens (data.seq_len) in training.")
    self._views = views * 2 if len(views) == 1 else views  # Only dropout tells these two apart.
    lengths = np.max([view.lengths for view in views], axis=0)
    padded = padded_lengths(lengths, choose_lengths(lengths, data.buckets, data.seq_len))
    self._epochs = Epochs(padded, config.batch_size, config.seed)
    self.train_rows, self.largest_step = len(padded), self._epochs.longest_step
    flops = len(self._views) * np.mean(self.encoder_config.flops_per_row(padded))
    self.flops_per_row = float(flops * (1 if task.train_encoder else 2 / 3))
    self.best_by = self._data.dev.metric if self._data.dev else None
    self._score_on(self._data.dev)

  def _settle(self, num_views: int) -> None:
    task, model = self.config.task, self.config.model
    task.pooling = task.pooling or ("cls" if num_views == 1 else "pooler")
    has_prompts = model.prompts.layout != "off"
    task.train_encoder = not has_prompts if task.train_encoder is None else task.train_encoder
    if task.hinge_weight and num_views < 3:
      raise Error(
        f"task.hinge_weight is {task.hinge_weight}, but the data has no hard negatives. Give "
        "triplets or an NLI file, or set task.hinge_weight=0."
      )
    if num_views == 1 and not (model.dropout or model.attention_dropout):
      raise Error("Without dropout, a sentence's two views are the same. Raise model.dropout.")
    if not (task.train_encoder or has_prompts or task.pooling == "pooler"):
      raise Error("Nothing in the embedding would learn. Set model.prompts.layout=deep.")
    if self.start is None and not task.train_encoder:
      log.warn("init_from is unset, so the frozen encoder is random, and will score low.")

  def _score_on(self, benchmark: Benchmark | None) -> None:
    self._benchmark, self.eval_rows = benchmark, len(benchmark.texts) if benchmark else 0
    if benchmark:
      self._longest = self.encoder_config.working_length
      self._scored = rows_of(
        tokenize(self.tokenizer, benchmark.texts), self.tokenizer, self._longest
      )
      lengths = choose_lengths(self._scored.lengths, 4, self._longest)
      self._padded = padded_lengths(self._scored.lengths, lengths)

  @property
  def pooling(self) -> Pooling:
    return Pooling(self.config.task.pooling)

  def init(self, key: PRNGKeyArray) -> Parameters:
    cfg, (encoder_key, pooler_key) = self.encoder_config, jax.random.split(key)
    tokens = tokens_of(self._views[0].batch(np.arange(1), self.config.data.seq_len))
    params = {"encoder": Encoder(cfg).init(encoder_key, tokens)["params"]}
    if self.pooling.kind in _THROUGH_POOLER:
      pooler = Linear(cfg, cfg.hidden_size)
      params["pooler"] = pooler.init(pooler_key, jnp.zeros(cfg.hidden_size))["params"]
    if self.config.task.train_encoder:
      return Parameters(params)
    flat = flatten_dict(params)
    learned = {path: x for path, x in flat.items() if path[0] == "pooler" or path[1] == "prompts"}
    frozen = {path: x for path, x in flat.items() if path not in learned}
    return Parameters(unflatten_dict(learned), unflatten_dict(frozen))

  def new_layers(self) -> Sequence[str]:
    """A pooler that was trained for something else is a worse start than a new one."""
    before = self.start and self.start.pooling
    return () if before and before.kind in _THROUGH_POOLER else ("pooler",)

  def _embed(self, params: Tree, rows: Batch, keys: Any, kind: str) -> Float[Array, "B D"]:
    tokens = tokens_of(rows)
    states: Any = Encoder(self.encoder_config).apply({"params": params["encoder"]}, tokens, keys)
    return pool(Pooling(kind), states, tokens.segment_ids, rows["class_positions"], params)

  def forward(self, params: Tree, batch: Batch, context: Context) -> Output:
    params = unflatten_dict(flatten_dict(context.frozen or {}) | flatten_dict(params))
    if not context.training:
      return Output(outputs=self._embed(params, batch, None, self.pooling.kind))
    count, views = batch["texts"].shape
    rows = {name: x.reshape(count * views, *x.shape[2:]) for name, x in batch.items() if x.ndim > 1}
    keys = fold_in(batch["keys"][:, None], jnp.arange(views)).reshape(-1)
    vectors = self._embed(params, rows, keys, "pooler" if "pooler" in params else self.pooling.kind)
    return Output(outputs=(vectors.reshape(count, views, -1), batch["texts"], batch["is_real"]))

  def couple(self, outputs: Tree) -> Mapping[str, Float[Array, ""]]:
    (vectors, texts, is_real), task = outputs, self.config.task
    settings = task.temperature, task.hinge_margin, task.hard_negative_weight
    contrast, hinge = anchor_losses(vectors, find_negatives(texts, is_real), *settings)
    losses = {"contrastive_loss": contrast}
    if task.hinge_weight:
      losses["hinge_loss"] = task.hinge_weight * hinge
    return {name: each.mean(where=is_real) for name, each in losses.items()}

  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    planned = self._epochs.batch(step)
    views = [view.batch(planned.rows[rows], planned.length) for view in self._views]
    batch = {name: np.stack([view[name] for view in views], axis=1) for name in _INPUTS}
    hashes = RowRandom.of(0, batch["ids"], batch["position_ids"]).keys.sum(-1).astype(np.uint32)
    return batch | {
      "texts": hashes,
      "is_real": planned.is_real[rows],
      "keys": self.keys(step, rows),
    }

  def eval_batch(self, rows: Int[np.ndarray, "B"]) -> Batch:
    chosen = self._scored.by_length[rows]
    return self._scored.batch(chosen, self._padded[chosen].max())

  def score(self, outputs: Tree) -> Mapping[str, float]:
    assert self._benchmark
    return self._benchmark.score(outputs[np.argsort(self._scored.by_length)])

  def plots(self, outputs: Tree) -> Sequence[Plot]:
    assert self._benchmark
    return self._benchmark.plots(outputs[np.argsort(self._scored.by_length)])

  def for_test(self) -> "Contrastive | None":
    if self._data.test is None:
      return None
    task = copy.copy(self)
    task._score_on(self._data.test)
    return task

  def fingerprints(self) -> Mapping[str, str]:
    digest = hashlib.sha256()
    for view in self._data.views:
      for array in (view.ids, view.starts, view.stops):
        digest.update(np.ascontiguousarray(array).data)
    scored = {"data.eval_path": self._data.dev, "data.test_path": self._data.test}
    hashes = {
      k: hashlib.sha256(repr(b and b.texts).encode()).hexdigest() for k, b in scored.items()
    }
    return {**super().fingerprints(), "data.path": digest.hexdigest(), **hashes}

  def describe(self, batch: Batch) -> list[dict[str, Any]]:
    return [
      {
        name: " ".join(self.tokenizer.pieces(ids[segments > 0]))
        for name, ids, segments in zip(
          ("anchor", "positive", "negative"), batch["ids"][n], batch["segment_ids"][n], strict=False
        )
      }
      for n in np.flatnonzero(batch["is_real"])
    ]


TASK = Contrastive
