"""Sentence embeddings by contrast: SimCSE (arXiv 2104.08821), and with prompts PromCSE."""

import copy
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plmx import log
from plmx.charts import Plot
from plmx.config.defaults import Config
from plmx.config.keys.promcse import POOLINGS
from plmx.data.buckets import choose_lengths, padded_lengths
from plmx.data.embeddings.benchmark import Benchmark
from plmx.data.random import RowRandom
from plmx.data.task_rows import sampled_ids, tokenize
from plmx.errors import Error
from plmx.kernels.dropout import fold_in
from plmx.models.encoder import make_encoder
from plmx.models.layers import Linear
from plmx.models.pooling import Pooling, pool
from plmx.tasks.base import Batch, Context, Output, Parameters, Tree
from plmx.tasks.contrastive_data import load_data
from plmx.tasks.contrastive_rows import TrainingRows
from plmx.tasks.embedding_inputs import embedding_rows, prompted
from plmx.tasks.embedding_losses import (
  anchor_losses,
  find_negatives,
  is_given,
  ranking_loss,
  teacher_losses,
)
from plmx.tasks.text import TOKEN_INPUTS, TextTask, tokens_of

_INPUTS = (*TOKEN_INPUTS, "class_positions")


class Contrastive(TextTask):
  next_command = "plmx embed {run} --data FILE --output vectors.npy"

  def __init__(self, config: Config) -> None:
    super().__init__(config)
    self._data = load_data(config, self.given_tokenizer)
    self.use_tokenizer(self._data.tokenizer, self._data.tokenizer.layout(1))
    self._resolve(len(self._data.views))
    self._check_known()
    self._rows = TrainingRows(config, self._data, self.pooling)
    self.train_rows, self.largest_step = self._rows.count, self._rows.largest_step
    self.flops_per_row = self._mean_flops() * (1 if config.task.train_encoder else 2 / 3)
    self.best_by = self._data.dev.metric if self._data.dev else None
    self._score_on(self._data.dev)

  def _check_known(self) -> None:
    for view in self._data.views:
      if view.texts:  # A corpus is checked as it is opened.
        self.tokenizer.check_known(view.ids, "the training texts")
    for name, benchmark in {"dev": self._data.dev, "test": self._data.test}.items():
      if benchmark:
        self.tokenizer.check_known(
          sampled_ids(self.tokenizer, benchmark.texts), f"the {name} texts"
        )

  def _mean_flops(self) -> float:
    lengths, counts = np.unique(self._rows.lengths, return_counts=True)
    of_text = self.encoder_config.flops_per_row
    flops = [
      sum((views.stop - views.start) * of_text(own) for views, own in self._rows.groups(length))
      for length in lengths.tolist()
    ]
    return float(np.average(flops, weights=counts))

  def _resolve(self, num_views: int) -> None:
    task, model, own = self.config.task, self.config.model, self._inherited_pooling
    if own and not task.pooling and own.kind not in POOLINGS:
      raise Error(
        f"The pooling of {self.config.init_from} is {own.kind!r}, which plmx lacks. To train its "
        f"encoder with another, set task.pooling to one of: {', '.join(POOLINGS)}."
      )
    task.pooling = task.pooling or (own.kind if own else "cls" if num_views == 1 else "pooler")
    if task.dense_for_cls is None and own and own.kind == "cls" and not self._inherits_dense:
      task.dense_for_cls = False  # A random layer would spoil what the model has learned.
    has_prompts = model.prompts.layout != "off"
    task.train_encoder = not has_prompts if task.train_encoder is None else task.train_encoder
    if task.hinge_weight and num_views < 3:
      raise Error(
        f"task.hinge_weight is {task.hinge_weight}, but the data has no hard negatives. Give "
        "triplets or an NLI file, or set task.hinge_weight=0."
      )
    width = self.pooling.width(model.hidden_size)
    if not all(isinstance(n, int) and 0 < n <= width for n in task.matryoshka or ()):
      raise Error(f"task.matryoshka is {task.matryoshka}. Give whole numbers from 1 to {width}.")
    if num_views == 1 and not (model.dropout or model.attention_dropout):
      raise Error("Without dropout, a sentence's two views are the same. Raise model.dropout.")
    if not (task.train_encoder or has_prompts or task.pooling == "pooler"):
      raise Error("Nothing in the embedding would learn. Set model.prompts.layout=deep.")
    if own and has_prompts and self.init_model and not self.init_model.config.prompts:
      log.info(
        "The new prompts change the embedding of init_from, so step 0 scores otherwise. With "
        "model.prompts.layout=off, it starts as it is."
      )
    if self.init_model is None and not task.train_encoder:
      log.warn("init_from is unset, so the frozen encoder is random, and will score low.")

  def _score_on(self, benchmark: Benchmark | None) -> None:
    self._benchmark, self.eval_rows = benchmark, len(benchmark.texts) if benchmark else 0
    if benchmark:
      cfg, self._benchmark = self.encoder_config, prompted(benchmark, self.pooling)
      longest = self.pooling.within(cfg.max_length).max_length or cfg.working_length
      pieces = tokenize(self.tokenizer, self._benchmark.texts)
      self._scored = embedding_rows(pieces, self.tokenizer, longest)
      lengths = choose_lengths(self._scored.lengths, 4, longest)
      self._padded = padded_lengths(self._scored.lengths, lengths)

  @property
  def pooling(self) -> Pooling:
    """An embedder keeps its normalisation, length limit, prompts and dimensions."""
    task, own = self.config.task, self._inherited_pooling or Pooling()
    given = {"query": task.query_prompt, "document": task.document_prompt}
    prompts = dict(own.prompts) | {name: text for name, text in given.items() if text is not None}
    max_length = task.max_length or own.max_length
    return own._replace(kind=task.pooling, max_length=max_length, prompts=tuple(prompts.items()))

  @property
  def _inherited_pooling(self) -> Pooling | None:
    return self.init_model.pooling if self.init_model else None

  @property
  def _inherits_dense(self) -> bool:
    """Whether `init_from` has a dense layer that was trained for its embedding."""
    own, record = self._inherited_pooling, self.init_model and self.init_model.run_record
    if own and own.kind == "cls":
      return bool(record and record["task"].get("dense_for_cls") is not False)
    return bool(own and own.kind == "pooler")

  def init(self, key: PRNGKeyArray) -> Parameters:
    cfg, (encoder_key, pooler_key) = self.encoder_config, jax.random.split(key)
    (anchors, *_), _ = self._rows.at(0)
    tokens = tokens_of(anchors.batch(np.arange(1), self.config.data.seq_len))
    params = {"encoder": make_encoder(cfg).init(encoder_key, tokens)["params"]}
    kind = self.pooling.kind
    if kind == "pooler" or (kind == "cls" and self.config.task.dense_for_cls is not False):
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
    return () if self._inherits_dense else ("pooler",)

  def _embed(self, params: Tree, rows: Batch, keys: Any, pooling: Pooling) -> Float[Array, "B D"]:
    tokens = tokens_of(rows)
    states: Any = make_encoder(self.encoder_config).apply(
      {"params": params["encoder"]}, tokens, keys
    )
    return pool(pooling, states, tokens.segment_ids, rows["class_positions"], params)

  def forward(self, params: Tree, batch: Batch, context: Context) -> Output:
    params = unflatten_dict(flatten_dict(context.frozen or {}) | flatten_dict(params))
    if not context.training:
      return Output(outputs=self._embed(params, batch, None, self.pooling))
    kind = "pooler" if "pooler" in params else self.pooling.kind
    pooling = Pooling(kind, dimensions=self.pooling.dimensions)
    count, num_views, longest = batch["ids"].shape
    keys, vectors = fold_in(batch["keys"][:, None], jnp.arange(num_views)), []
    for views, length in self._rows.groups(longest):
      rows = {name: batch[name][:, views, :length].reshape(-1, length) for name in TOKEN_INPUTS}
      rows["class_positions"] = batch["class_positions"][:, views].reshape(-1)
      found = self._embed(params, rows, keys[:, views].reshape(-1), pooling)
      vectors.append(found.reshape(count, -1, found.shape[-1]))
    about = {name: batch[name] for name in ("texts", "is_real", "scores") if name in batch}
    return Output(outputs=(jnp.concatenate(vectors, 1), about))

  def couple(self, outputs: Tree) -> Mapping[str, Float[Array, ""]]:
    """Each loss is summed over the whole vectors and their first `task.matryoshka` numbers."""
    vectors, rows = outputs
    widths = dict.fromkeys((vectors.shape[-1], *(self.config.task.matryoshka or ())))
    by_width = [self._losses(vectors[..., :width], rows) for width in widths]
    return jax.tree.map(lambda *losses: sum(losses), *by_width)

  def _losses(self, vectors: Float[Array, "N V D"], rows: Batch) -> dict[str, Float[Array, ""]]:
    task, texts, is_real = self.config.task, rows["texts"], rows["is_real"]
    if self._data.has_scored_pairs:
      return {"ranking_loss": ranking_loss(vectors, rows["scores"], is_real, task.temperature)}
    settings = task.temperature, task.hinge_margin, task.hard_negative_weight
    contrast, hinge = anchor_losses(vectors, find_negatives(texts, is_real), *settings)
    losses = {"contrastive_loss": contrast}
    if task.hinge_weight:
      losses["hinge_loss"] = task.hinge_weight * hinge
    if "scores" in rows and task.scores_weight:
      taught = teacher_losses(vectors, rows["scores"], is_given(texts), task.temperature)
      losses["teacher_loss"] = task.scores_weight * taught
    return {name: each.mean(where=is_real) for name, each in losses.items()}

  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    texts, planned = self._rows.at(step)
    views = [view.batch(planned.rows[rows], planned.length) for view in texts]
    batch = {name: np.stack([view[name] for view in views], axis=1) for name in _INPUTS}
    hashes = RowRandom.of(0, batch["ids"], batch["position_ids"]).keys.sum(-1).astype(np.uint32)
    if self._data.scores is not None:
      batch["scores"] = self._data.scores[planned.rows[rows]]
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

  def _training_hash(self) -> str:
    data, digest = self._data, hashlib.sha256()
    if data.fingerprint:
      return data.fingerprint
    for view in data.views:
      for array in (view.ids, view.starts, view.stops):
        digest.update(np.ascontiguousarray(array[:]).data)
    if data.scores is not None and (data.has_scored_pairs or self.config.task.scores_weight):
      digest.update(data.scores.tobytes())
    return digest.hexdigest()

  def fingerprints(self) -> Mapping[str, str]:
    scored = {"data.eval_path": self._data.dev, "data.test_path": self._data.test}
    hashes = {
      k: hashlib.sha256(repr(b and b.texts).encode()).hexdigest() for k, b in scored.items()
    }
    return {**super().fingerprints(), "data.path": self._training_hash(), **hashes}

  def describe(self, batch: Batch) -> list[dict[str, Any]]:
    count, described = batch["texts"].shape[1], []
    names = ("anchor", "positive", "negative", *(f"negative_{n}" for n in range(2, count)))
    shown = np.insert(is_given(batch["texts"]), 0, True, axis=1)
    for n in np.flatnonzero(batch["is_real"]):
      texts = (
        ids[real > 0] for ids, real in zip(batch["ids"][n], batch["segment_ids"][n], strict=True)
      )
      views = itertools.compress(zip(names, texts, strict=False), shown[n])
      scores = {"scores": batch["scores"][n].tolist()} if "scores" in batch else {}
      described.append({name: " ".join(self.tokenizer.pieces(ids)) for name, ids in views} | scores)
    return described
