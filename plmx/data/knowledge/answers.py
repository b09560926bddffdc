"""Which entities complete a triple: for filtered ranks, and for negatives that are truly false."""

import numpy as np
from jaxtyping import Bool, Float, Int

from plmx.data import ragged
from plmx.data.knowledge.triples import Triples
from plmx.data.random import RowRandom, shuffled

TAIL, HEAD = 0, 1  # The end of a triple that is asked for.
_TRIES = (
  8  # To draw a false triple. A question that nearly every entity answers may get a true one.
)


def asked_ends(triples: Triples) -> Int[np.ndarray, "N 2"]:
  return triples[:, [2, 0]]


def distinct(keys: np.ndarray) -> np.ndarray:
  """In order. `np.unique` hashes them first, which for millions is many times slower."""
  keys = np.sort(keys, axis=None)
  return np.delete(keys, 1 + np.flatnonzero(keys[1:] == keys[:-1]))


class Answers:
  """Each triple answers two questions: its head and relation, and its relation and tail."""

  def __init__(self, triples: Triples, num_entities: int, num_relations: int) -> None:
    self.num_entities, self._num_relations = num_entities, num_relations
    self._keys = distinct(self._questions(triples) + asked_ends(triples))

  def _questions(self, triples: Triples) -> Int[np.ndarray, "N 2"]:
    """Spaced so that adding an entity's number gives a key for that answer."""
    given, relations = triples[:, [0, 2]].astype(np.int64), triples[:, 1:2]
    return ((given * self._num_relations + relations) * 2 + [TAIL, HEAD]) * self.num_entities

  def among(self, triples: Triples, candidates: Int[np.ndarray, "C"]) -> Bool[np.ndarray, "B 2 C"]:
    """Which of the ascending `candidates` answer each question."""
    questions = self._questions(triples).ravel()
    ends = (np.searchsorted(self._keys, questions + n) for n in (0, self.num_entities))
    owners, places = ragged.items_between(*ends)
    entities = self._keys[places] % self.num_entities
    columns = np.minimum(np.searchsorted(candidates, entities), len(candidates) - 1)
    is_candidate = candidates[columns] == entities
    found = np.zeros((len(questions), len(candidates)), bool)
    found[owners[is_candidate], columns[is_candidate]] = True
    return found.reshape(len(triples), 2, -1)

  def head_odds(self) -> Float[np.ndarray, "R"]:
    """Wang et al.'s Bernoulli rule: tails per head / (tails per head + heads per tail)."""
    sides = distinct(self._keys // self.num_entities) % (2 * self._num_relations)
    heads, tails = np.bincount(sides, minlength=2 * self._num_relations).reshape(-1, 2).T
    return tails / np.maximum(heads + tails, 1)

  def false_ones(
    self, triples: Triples, ends: Int[np.ndarray, "B K"], random: RowRandom
  ) -> Int[np.ndarray, "B K"]:
    """Uniform entities that make no known triple when they replace these `ends`."""
    questions = np.take_along_axis(self._questions(triples), ends, axis=1)
    entities, is_true = np.zeros_like(ends), np.ones(ends.shape, bool)
    for attempt in range(_TRIES):
      drawn = random.below(f"negative {attempt}", self.num_entities, ends.shape[1])
      entities[is_true] = drawn[is_true]
      keys = (questions + entities)[is_true]
      places = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
      is_true[is_true.copy()] = self._keys[places] == keys
      if not is_true.any():
        break
    return entities


class Ranking:
  """The batches in which some triples' ends are ranked.

  The candidates are all entities. If there are over `most`, they are those of the triples and a
  seeded sample of the others.
  """

  def __init__(self, triples: Triples, known: Answers, most: int) -> None:
    self.triples, self._known = triples, known
    sample = shuffled(0, np.arange(min(most, known.num_entities)), known.num_entities)
    self.candidates = np.union1d(sample, asked_ends(triples)).astype(np.int32)

  def batch(self, rows: Int[np.ndarray, "B"]) -> dict[str, np.ndarray]:
    triples = self.triples[rows]
    return {
      "triples": triples,
      "answers": np.searchsorted(self.candidates, asked_ends(triples)).astype(np.int32),
      "is_true": self._known.among(triples, self.candidates),
    }

  def metrics(self, ranks: Float[np.ndarray, "N 2"]) -> dict[str, float]:
    hits = {f"hits_at_{k}": float(np.mean(ranks <= k)) for k in (1, 3, 10)}
    mrr = float(np.mean(1 / ranks, dtype=np.float64))
    return {"examples": len(ranks), "mrr": mrr, **hits, "candidates": len(self.candidates)}
