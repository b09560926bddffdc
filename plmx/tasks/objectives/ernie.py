"""ERNIE's denoising entity auto-encoder (arXiv 1905.07129), beside masked language modelling."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from plmx import log
from plmx.config.defaults import Config
from plmx.data.corpus import Corpus
from plmx.data.knowledge.alignment import CorpusEntities, into_slots
from plmx.data.knowledge.store import Knowledge
from plmx.data.layout import Rows
from plmx.data.pretraining.chunks import ChunkIndex, Documents
from plmx.data.pretraining.sampler import RowSource
from plmx.data.random import RowRandom
from plmx.errors import Error
from plmx.kernels.attention import MASK_VALUE
from plmx.models.ernie import EntityHead
from plmx.models.heads import LMOutput, PretrainingModel, pick
from plmx.models.layers import RowKeys, Tokens
from plmx.tasks.base import Batch, Output, Tree
from plmx.tasks.objectives.common import Extension

CORRUPTIONS = ("replaced", "masked", "unchanged")
_REPLACED, _MASKED = 0.05, 0.15
_ROWS_AT_ONCE = 1024


class ErnieModel(PretrainingModel):
  """Its `extra` output is a point among the entity vectors for each of the mentions."""

  def setup(self) -> None:
    super().setup()
    self.entity_head = EntityHead(self.config)

  def __call__(  # type: ignore[override]
    self,
    tokens: Tokens,
    target_positions: Int[Array, "B P"],
    class_positions: Int[Array, "B"],
    row_keys: RowKeys = None,
    mention_positions: Int[Array, "B E"] | None = None,
  ) -> LMOutput:
    result = super().__call__(tokens, target_positions, class_positions, row_keys)
    if mention_positions is None:
      return result
    return result._replace(extra=self.entity_head(pick(result.states, mention_positions)))


class EntityDenoising(Extension):
  """Adds entities to a sampler's rows, corrupts them, and scores the model's guesses.

  The candidates are the entities of the whole global batch, or of all evaluation rows, so neither
  devices nor accumulation change a loss. Every host therefore samples the whole batch.
  """

  network = ErnieModel

  def __init__(self, config: Config, knowledge: Knowledge) -> None:
    super().__init__(config)
    self.annotator = self
    self._table = knowledge.vectors
    self._slots = min(config.data.max_entities or config.data.seq_len // 4, config.data.seq_len)
    self._of = functools.cache(lambda corpus: CorpusEntities(corpus, knowledge))
    self._trained: list[CorpusEntities] = []
    self._whole = functools.lru_cache(4)(self._sample)

  def select(self, documents: Documents, chunks: ChunkIndex) -> ChunkIndex:
    corpus, least = documents.corpus, self.config.data.min_entities
    entities = self._of(corpus)
    kept = entities.select(chunks, least)
    known, total = entities.counts.sum(), len(corpus.mention_starts)
    if not known and least:
      raise self._no_entities(corpus)
    if not len(kept):
      row = "held-out row" if documents.is_held_out else "row"
      raise Error(
        f"No {row} of {corpus.name} has {least} entities with a "
        f"vector ({known:,} of its {total:,} mentions have one). Lower data.min_entities."
      )
    if not documents.is_held_out:
      self._trained.append(entities)
      log.info(
        f"Entities in {corpus.name}: {known:,} of {total:,} mentions have a vector, and name "
        f"{np.count_nonzero(entities.counts):,} entities. {len(kept):,} of {len(chunks):,} rows "
        f"have at least {least}, and are used."
      )
    return kept

  def _no_entities(self, corpus: Corpus) -> Error:
    if not len(corpus.entities):
      return Error(f"{corpus.name} has no mentions of entities. Add them with `plmx link`.")
    return Error(
      f"No entity that {corpus.name} mentions has a vector: it names such as "
      f"{corpus.entities[0]!r}, and {self._table.source} such as {self._table.ids[0]!r}. Set "
      "data.entity_titles to a table from the one to the other."
    )

  def annotate(self, documents: Documents, rows: Rows) -> dict[str, np.ndarray]:
    by_token = self._of(documents.corpus).at(rows.sources)
    entities, positions = into_slots(by_token, self._slots)
    cut = np.maximum((by_token >= 0).sum(1) - self._slots, 0).astype(np.int32)
    is_scored = entities >= 0
    if documents.is_held_out:  # B may be from a training document.
      is_scored &= documents.hold(np.take_along_axis(rows.sources, positions, axis=1))
    return {
      "entities": entities,
      "mention_positions": positions,
      "entities_cut": cut,
      "is_scored_entity": is_scored,
    }

  def start(self, train: RowSource, held_out: RowSource, eval_rows: int) -> None:
    super().start(train, held_out, eval_rows)
    counts = sum(entities.counts for entities in self._trained)
    if not np.any(counts):
      raise self._no_entities(self._trained[0].corpus)
    self._commonest, self._distinct = int(np.argmax(counts)), int(np.count_nonzero(counts))

  def _sample(self, step: int) -> tuple[Batch, Int[np.ndarray, "C"]]:
    rows = super().batch(step, np.arange(self.ramps.rows_in(step)))
    return rows, np.setdiff1d(rows["entities"], [-1])

  @functools.cached_property
  def _eval_candidates(self) -> Int[np.ndarray, "C"]:
    parts = np.array_split(np.arange(self.eval_rows), self.eval_rows // _ROWS_AT_ONCE + 1)
    found = [self.held_out.rows(part)["entities"] for part in parts]
    return np.setdiff1d(np.concatenate(found), [-1])

  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    whole, candidates = self._whole(step)
    return self._corrupt({name: values[rows] for name, values in whole.items()}, candidates)

  def eval_batch(self, rows: Int[np.ndarray, "B"]) -> Batch:
    return self._corrupt(self.held_out.rows(rows), self._eval_candidates)

  def shared(self, step: int | None) -> Tree:
    """The candidates of a step, padded to one size, or with None those of the evaluation."""
    if not self.config.task.entity_loss:
      return None
    rows = self._eval_candidates if step is None else self._whole(step)[1]
    most = min(self.config.batch_size * self._slots, self._distinct)
    rows = np.pad(rows, (0, 1 if step is None else most - len(rows)), constant_values=-1)
    return {"vectors": self._table.take(rows), "is_candidate": rows >= 0}

  def _corrupt(self, batch: dict[str, np.ndarray], candidates: Int[np.ndarray, "C"]) -> Batch:
    entities, positions = batch["entities"], batch.pop("mention_positions")
    shown, is_scored = entities, batch.pop("is_scored_entity")
    if self.config.task.entity_loss:
      random = RowRandom.of(0, batch["keys"])
      draws = random.uniform("entity fate", self._slots)  # The name is hashed into the draws.
      corruptions = np.where(is_scored, np.digitize(draws, [_REPLACED, _REPLACED + _MASKED]), -1)
      or_none = np.append(candidates, np.int64(-1))
      others = or_none[random.below("entity", len(candidates), self._slots)]
      shown = np.select([corruptions == 0, corruptions == 1], [others, -1], entities)
      targets = np.searchsorted(candidates, entities)
      batch |= {"mention_positions": positions}
      batch |= {
        "entity_corruptions": corruptions.astype(np.int32),
        "entity_targets": targets.astype(np.int32),
      }
    return batch | {
      "shown_entities": shown.astype(np.int32),
      "entity_vectors": self._table.take(shown),
      "entity_positions": np.where(shown >= 0, positions, 0),
    }

  def inputs(self, batch: Batch) -> tuple:
    return (batch.get("mention_positions"),)

  def weights(self, batch: Batch) -> dict[str, Float[Array, "B"]]:
    if "entity_corruptions" not in batch:
      return {}
    corruptions = batch["entity_corruptions"]
    by_corruption = {
      f"entity_accuracy_{name}": (corruptions == n).sum(1) for n, name in enumerate(CORRUPTIONS)
    }
    baseline = {"entity_accuracy_of_commonest": by_corruption["entity_accuracy_masked"]}
    return {"entity_loss": (corruptions >= 0).sum(1), **by_corruption, **baseline}

  def score(self, result: LMOutput, batch: Batch, shared: Tree) -> Output:
    counts = {"entities": (batch["entities"] >= 0).sum(1), "entities_cut": batch["entities_cut"]}
    if result.extra is None:
      return Output(metrics=counts)
    corruptions, targets = batch["entity_corruptions"], batch["entity_targets"]
    allowed = shared["is_candidate"]
    if self.config.task.entity_candidates == "row":
      is_own = (targets[..., None] == jnp.arange(len(allowed))) & (corruptions[..., None] >= 0)
      allowed = is_own.any(1, keepdims=True)
    logits = jnp.where(allowed, result.extra @ shared["vectors"].T, MASK_VALUE)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    is_right = logits.argmax(-1) == targets
    metrics = {
      f"entity_accuracy_{x}": (is_right & (corruptions == n)).sum(1)
      for n, x in enumerate(CORRUPTIONS)
    }
    # What always guessing the training text's commonest entity scores on the masked ones.
    guessed = (batch["entities"] == self._commonest) & (corruptions == CORRUPTIONS.index("masked"))
    metrics["entity_accuracy_of_commonest"] = guessed.sum(1)
    return Output({"entity_loss": losses.sum(1, where=corruptions >= 0)}, metrics | counts)

  def describe(self, pieces: list[str], row: Batch) -> None:
    """Writes each entity after its token, as `⟨shown→answer⟩` if it was corrupted."""
    ids, positions = self._table.ids, row.get("mention_positions", row["entity_positions"])
    for entity, shown, at in zip(row["entities"], row["shown_entities"], positions, strict=True):
      if entity >= 0:
        before = "" if shown == entity else f"{ids[shown] if shown >= 0 else ''}→"
        pieces[at] += f"⟨{before}{ids[entity]}⟩"
