"""Each query's nearest documents, found a block at a time, and the scores of such rankings."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from plmx.data.embeddings.benchmark import Vectors, unit
from plmx.data.review import MOST_SHOWN, Line, Mistake, Review

SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
DEPTH = 1000  # As in TREC, a document that is ranked lower counts as missed.
_RECALLED, _TOP = (1, 10, 100), 10
_SCORES_AT_ONCE = 2**22
_SHOWN_HITS = 3


class Hits(NamedTuple):
  """One query's documents, in any order."""

  numbers: Int[np.ndarray, "N"]
  scores: Float[np.ndarray, "N"]


def closeness(
  similarity: str, queries: Float[np.ndarray, "Q D"], documents: Vectors
) -> Float[np.ndarray, "Q N"]:
  if similarity == "cosine":
    return unit(queries) @ unit(documents).T
  if similarity == "dot":
    return queries @ documents.T
  import scipy.spatial.distance

  distance = "cityblock" if similarity == "manhattan" else "euclidean"
  return -scipy.spatial.distance.cdist(queries, documents, distance)


def nearest(
  similarity: str,
  queries: Float[np.ndarray, "Q D"],
  blocks: Iterable[Vectors],
  depth: int,
  ceilings: Float[np.ndarray, "Q"] | None = None,
) -> list[Hits]:
  """Among the vectors of all `blocks`, of which it holds one. With `ceilings`, only those below."""
  numbers, scores = np.full((len(queries), depth), -1), np.full((len(queries), depth), -np.inf)
  first = 0
  for block in blocks:
    size = max(_SCORES_AT_ONCE // (len(block) + depth), 1)
    for start in range(0, len(queries), size):
      some = slice(start, start + size)
      new = np.nan_to_num(closeness(similarity, queries[some], block))
      if ceilings is not None:
        new[new >= ceilings[some, None]] = -np.inf
      both = np.hstack([scores[some], new])
      best = np.argpartition(both, -depth)[:, -depth:]
      earlier = np.take_along_axis(numbers[some], best.clip(max=depth - 1), 1)
      numbers[some] = np.where(best < depth, earlier, first + best - depth)
      scores[some] = np.take_along_axis(both, best, 1)
    first += len(block)
  return [Hits(n[s > -np.inf], s[s > -np.inf]) for n, s in zip(numbers, scores, strict=True)]


@dataclasses.dataclass(frozen=True)
class Judged:
  """A query's relevant documents by number, with how relevant each is.

  A number that is no document's counts as one that is never found. If the query is a document
  `itself`, that is left out of the ranking, as in BEIR.
  """

  gains: Mapping[int, float]
  itself: int | None = None

  def ranking(self, hits: Hits) -> list[int]:
    """Of documents that tie, the irrelevant come first, so a constant model scores lowest."""
    numbers = hits.numbers.tolist()
    order = np.lexsort((np.array([self.gains.get(n, 0) for n in numbers]), -hits.scores))
    return [numbers[n] for n in order if numbers[n] != self.itself][:DEPTH]

  def scores(self, ranking: Sequence[int]) -> dict[str, float]:
    found = np.array([self.gains.get(number, 0) for number in ranking])
    ranks, best = np.flatnonzero(found) + 1, np.sort([*self.gains.values()])[::-1]
    first = ranks[0] if len(ranks) else np.inf
    ours, ideal = ((x[:_TOP] / np.log2(np.arange(len(x[:_TOP])) + 2)).sum() for x in (found, best))
    return {
      **{f"recall_at_{k}": np.sum(ranks <= k) / max(len(best), 1) for k in _RECALLED},
      "mrr": 1 / first,
      "mrr_at_10": (first <= _TOP) / first,
      "ndcg_at_10": ours / ideal if ideal else 0.0,
    }


def rankings(judged: Sequence[Judged], hits: Iterable[Hits]) -> list[list[int]]:
  return [query.ranking(found) for query, found in zip(judged, hits, strict=True)]


def mean_scores(judged: Sequence[Judged], ranked: Iterable[Sequence[int]]) -> dict[str, float]:
  rows = [query.scores(ranking) for query, ranking in zip(judged, ranked, strict=True)]
  return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def review(
  queries: Sequence[str],
  judged: Sequence[Judged],
  ranked: Sequence[Sequence[int]],
  documents: Iterable[str],
) -> Review:
  """The queries that fail, each with its first hits and the relevant documents below them."""
  ndcgs = [q.scores(hits)["ndcg_at_10"] for q, hits in zip(judged, ranked, strict=True)]
  failed = [n for n in np.argsort(ndcgs, kind="stable") if ndcgs[n] < 1 and judged[n].gains]
  names = {n: _named_documents(judged[n], ranked[n]) for n in failed[:MOST_SHOWN]}
  wanted = {number for named in names.values() for number in named}
  texts = {number: text for number, text in enumerate(documents) if number in wanted}
  mistakes = []
  for n, named in names.items():
    lines = [Line(name, texts.get(k, "(It is not in the corpus.)")) for k, name in named.items()]
    place = f"nDCG@10 of {ndcgs[n]:.2f}"
    mistakes.append(Mistake(-ndcgs[n], place, [Line("Query", queries[n]), *lines]))
  return Review(mistakes, "queries with the lowest nDCG@10")


def _named_documents(judged: Judged, ranking: Sequence[int]) -> dict[int, str]:
  """The few to show, by number, with their ranks and whether they are relevant."""
  ranks = {number: rank for rank, number in enumerate(ranking, start=1)}
  first = ranking[:_SHOWN_HITS]
  missed = sorted(judged.gains.keys() - first, key=lambda number: ranks.get(number, np.inf))
  return {
    number: f"{'Relevant' if number in judged.gains else 'Wrong'}, "
    + (f"rank {ranks[number]}" if number in ranks else "not found")
    for number in (*first, *missed[:_SHOWN_HITS])
  }
