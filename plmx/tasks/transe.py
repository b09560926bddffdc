"""Entity vectors from a knowledge graph's triples."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from plmx import log, plugins
from plmx.checkpoints import graph_run
from plmx.config.defaults import Config
from plmx.config.flat import to_plain
from plmx.data.knowledge.answers import Answers, Ranking, distinct
from plmx.data.knowledge.triples import Graph, Triples, build_graph, find_files, read_graph
from plmx.data.random import RowRandom, shuffled
from plmx.data.tables.records import Options
from plmx.data.task_files import mentions, releases
from plmx.data_pipelines import sample
from plmx.errors import Error
from plmx.kernels.attention import MASK_VALUE
from plmx.models.transe import TransE
from plmx.tasks import leaks
from plmx.tasks.base import Batch, Context, Output, Parameters, Selection, Task, Tree

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 5000
_MOST_UPDATED_WHOLE = 50_000  # Entities. Up to here that costs little, and it scores a bit better.


class GraphTask(Task):
  best_by = "mrr"
  next_command = "plmx export {run} --format vectors --output vectors"

  def __init__(self, config: Config) -> None:
    super().__init__(config)
    if config.model.dtype not in ("auto", "float32"):
      log.info("TransE's distances need float32, so model.dtype is that.")
    config.model.dtype = "float32"
    self.model, self._uses_margin = TransE.from_settings(config.model), config.task.loss == "margin"
    is_own = plugins.is_custom(config.optimizer.name)
    if is_own and config.optimizer.sparse:  # Its state need not have a row for each entity.
      raise Error("optimizer.sparse does not go with an optimizer of your own. Unset it.")
    self._use(load_graph(config.data))
    if config.optimizer.sparse is None:
      config.optimizer.sparse = len(self.graph.entities) > _MOST_UPDATED_WHOLE and not is_own

  def _use(self, graph: Graph) -> None:
    self.graph, self._sizes = graph, (len(graph.entities), len(graph.relations))
    self._train, self._known = self.graph.splits["train"], Answers(self.graph.known, *self._sizes)
    if self._uses_margin:
      self._trained = Answers(self._train, *self._sizes)
      self._head_odds = self._trained.head_odds()
    self.train_rows = len(self._train)
    self._rank("valid")

  def _rank(self, split: str) -> None:
    self._ranking = Ranking(self.graph.splits[split], self._known, self.config.task.candidates)
    self.eval_rows = len(self._ranking.triples)

  def init(self, key: PRNGKeyArray) -> Parameters:
    return Parameters(self.model.init(key, *self._sizes))

  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    config = self.config
    counters = step * config.batch_size + rows
    triples = self._train[shuffled(config.seed, counters, len(self._train))]
    batch = {"triples": triples, "keys": self.keys(step, rows)}
    if not self._uses_margin:
      return batch
    random, odds = RowRandom.of(config.seed, counters), self._head_odds[triples[:, 1:2]]
    ends = (random.uniform("end", config.task.negatives) < odds).astype(np.int32)
    return batch | {"ends": ends, "negatives": self._trained.false_ones(triples, ends, random)}

  def shared(self, step: int) -> Tree:
    if self._uses_margin:
      return None
    total = len(self.graph.entities)
    places = step * total + np.arange(min(self.config.task.negatives, total))
    return shuffled(self.config.seed + 1, places, total).astype(np.int32)

  def eval_shared(self) -> Tree:
    return self._ranking.candidates

  def eval_batch(self, rows: Int[np.ndarray, "B"]) -> Batch:
    return self._ranking.batch(rows)

  def select(self, batch: Batch, shared: Tree) -> Selection:
    if not self.config.optimizer.sparse:
      return Selection({}, batch, shared)
    total = len(self.graph.entities)
    triples, negatives = batch["triples"], batch["negatives"] if self._uses_margin else shared
    used = jnp.concatenate([triples[:, ::2].ravel(), negatives.ravel()])
    rows = jnp.unique(used, size=min(len(used), total), fill_value=total)
    triples = triples.at[:, ::2].set(jnp.searchsorted(rows, triples[:, ::2]))
    negatives = jnp.searchsorted(rows, negatives)
    if self._uses_margin:
      return Selection(
        {"entities": rows}, {**batch, "triples": triples, "negatives": negatives}, None
      )
    return Selection({"entities": rows}, {**batch, "triples": triples}, negatives)

  def forward(self, params: Tree, batch: Batch, context: Context) -> Output:
    if not context.training:
      return Output(outputs=self.model.ranks(params, context.shared, batch))
    points, answers = self.model.questions(params, batch["triples"], batch["keys"])
    own = self.model.between(points, answers)
    if self._uses_margin:
      return Output({"loss": self._margin_loss(params, batch, points, own)})
    others = self.model.to_each(points, self.model.rows(params["entities"], context.shared))
    is_answer = batch["triples"][:, ::-2, None] == context.shared
    rivals = jax.nn.logsumexp(jnp.where(is_answer, MASK_VALUE, -others), axis=-1)
    return Output({"loss": jax.nn.softplus(own + rivals).mean(1)})

  def _margin_loss(
    self, params: Tree, batch: Batch, points: Float[Array, "B 2 W"], own: Float[Array, "B 2"]
  ) -> Float[Array, "B"]:
    is_head = batch["ends"] > 0
    asked = jnp.where(is_head[..., None], points[:, 1:], points[:, :1])
    others = self.model.between(asked, self.model.rows(params["entities"], batch["negatives"]))
    gaps = jnp.where(is_head, own[:, 1:], own[:, :1]) - others
    return jax.nn.relu(self.config.task.margin + gaps).mean(1)

  def score(self, outputs: Tree) -> Mapping[str, float]:
    return self._ranking.metrics(outputs)

  def for_test(self) -> "GraphTask | None":
    if not len(self.graph.splits.get("test", ())):
      return None
    task = copy.copy(self)
    task._rank("test")
    return task

  def fingerprints(self) -> Mapping[str, str]:
    return {"data.path": self.graph.fingerprint}

  def keep_numbering(self, folder: Path) -> None:
    if graph_run.is_graph_run(folder):
      self._use(graph_run.numbered_as_in(folder, self.graph))

  def save_assets(self, folder: Path) -> None:
    graph_run.write_graph(folder, self.graph, to_plain(dataclasses.asdict(self.model)))

  def describe(self, batch: Batch) -> list[dict[str, Any]]:
    entities, relations = self.graph.entities, self.graph.relations
    return [
      {"head": entities[head], "relation": relations[relation], "tail": entities[tail]}
      for head, relation, tail in batch["triples"]
    ]


def _read(data: Config) -> Graph:
  if data.path is None:
    sample.announce(
      "the references between Python's modules and classes.",
      "It shows that plmx runs, and nothing more.",
      "For your own graph, add --config.data.path=FOLDER",
    )
    return build_graph({"train": (("", triple) for triple in sample.triples())})
  given = {"valid": data.eval_path, "test": data.test_path}
  paths = find_files(data.path) | {split: path for split, path in given.items() if path}
  graph = read_graph(paths, data.encoding)
  for split, path in paths.items():
    if not len(graph.splits[split]):
      raise Error(f"{path} has no triples. Give a file with a head, relation and tail a line.")
  return graph


def _keys(rows: Int[np.ndarray, "N _"]) -> np.ndarray:
  return RowRandom.of(0, *rows.T).keys


def _is_among(keys: np.ndarray, others: np.ndarray) -> Bool[np.ndarray, "N"]:
  """Unlike `np.isin`, it sorts only the `others`, which are few."""
  others = np.sort(others)
  return others[np.searchsorted(others, keys) % len(others)] == keys


def _answer_pairs(graph: Graph, paths: Sequence[str], encoding: str | None) -> np.ndarray:
  """A key for the two entities of each example in these relation files, in either order."""
  numbers = {name: n for n, name in enumerate(graph.entities)}
  options = Options(labelled=False, encoding=encoding)
  pairs = [(-1, -1)]
  for path in paths:
    for example in mentions.related_mentions(releases.read_table(path, options), options):
      at = {(link.start, link.end): numbers.get(link.entity, -1) for link in example.links}
      head, tail = (at.get(span, -1) for span in example.spans)
      pairs += [(head, tail), (tail, head)]
  return _keys(np.array(pairs))


def _without(
  train: Triples, scored: Mapping[str, Triples], drop_overlap: bool
) -> Int[np.ndarray, "M 3"]:
  keys, is_scored = _keys(train), np.zeros(len(train), bool)
  for split, triples in scored.items():
    if np.array_equal(triples, train):
      leaks.announce_training_scores(f"The {split} file")
    else:
      is_scored |= _is_among(keys, _keys(triples))
  return train[leaks.rows_to_train_on(is_scored, drop_overlap, "triples")]


def load_graph(data: Config) -> Graph:
  """With a `valid` split, which is held out of the training triples if no file gives it."""
  graph = _read(data)
  splits = dict(graph.splits)
  train = _without(splits.pop("train"), splits, data.drop_overlap)
  if data.leave_out:
    tells = _is_among(_keys(train[:, ::2]), _answer_pairs(graph, data.leave_out, data.encoding))
    log.info(f"data.leave_out keeps {tells.sum():,} triple(s) out of training.")
    train, splits["left_out"] = train[~tells], train[tells]
  if "valid" not in splits:
    keys = _keys(train)
    if len(ordered := distinct(keys)) < 2:
      raise Error(f"{data.path} has too few triples to hold one out. Add more.")
    count = int(np.clip(_HELD_OUT_SHARE * len(ordered), 1, _MOST_HELD_OUT))
    train, splits["valid"] = train[keys >= ordered[count]], train[keys < ordered[count]]
    log.info(f"There is no valid file, so {len(splits['valid']):,} triples are held out.")
  if not len(train):
    raise Error(f"data.leave_out leaves no triple of {data.path} to train on. Unset it.")
  is_trained = np.bincount(train[:, ::2].ravel(), minlength=len(graph.entities)) > 0
  for split in ("valid", "test") if "test" in splits else ("valid",):
    if new := (~is_trained[splits[split][:, ::2]]).any(1).sum():
      log.info(f"{new:,} {split} triple(s) have an entity that training lacks. They are scored.")
  splits = {"train": train, **splits}
  sizes = ", ".join(f"{len(triples):,} {split}" for split, triples in splits.items())
  log.info(f"{len(graph.entities):,} entities, {len(graph.relations):,} relations: {sizes}.")
  return dataclasses.replace(graph, splits=splits)
