"""Searches a stream of documents with an embedder, and scores pairs with a cross-encoder."""

from collections.abc import Collection as Numbers
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from plmx.data.embeddings import keywords, ranking
from plmx.data.embeddings.ranking import Hits
from plmx.data.embeddings.retrieval import Collection
from plmx.data.review import Review
from plmx.data.task_files.texts import Texts
from plmx.errors import Error
from plmx.inference.batching import blocks
from plmx.inference.model import Model, warn_of_cuts
from plmx.inference.predict import Predictor
from plmx.models.heads import Head
from plmx.models.pooling import Pooling

_NO_AND_YES = (("0", "1"), ("false", "true"), ("label_0", "label_1"), ("no", "yes"))


def vectors_of(
  model: Model, pooling: Pooling, texts: Iterable[str], prompt: str
) -> Iterator[Float[np.ndarray, "N D"]]:
  """A block at a time. At the end it says how many texts were cut."""
  cut = total = 0
  for block in blocks(texts, len):
    vectors, more = model.embed_counting_cuts(block, pooling, prompt)
    cut, total = cut + more, total + len(block)
    yield vectors
  warn_of_cuts(cut, total, pooling)


def texts_at(texts: Iterable[str], numbers: Numbers[int]) -> dict[int, str]:
  return {number: text for number, text in enumerate(texts) if number in numbers}


def reads_pairs(head: Head) -> bool:
  return head.kind == "sequence" and head.options.get("num_texts") != 1


def can_rerank(head: Head) -> bool:
  labels = tuple(sorted(label.lower() for label in head.labels))
  return reads_pairs(head) and (len(labels) == 1 or labels in _NO_AND_YES)


class CrossEncoder:
  """A model whose head says how well a document suits a query."""

  def __init__(self, model: Model) -> None:
    labels = tuple(label.lower() for label in model.head.labels)
    if not can_rerank(model.head):
      raise Error(
        f"{model.saved.source} is no cross-encoder: its head must give a pair of texts one score, "
        "or the labels 0 and 1. Train one with --config finetune:rerank."
      )
    self._predictor = Predictor(model)
    self._signs = np.ones(1) if len(labels) == 1 else 2.0 * np.argsort(labels) - 1

  def scores(self, pairs: Iterable[tuple[str, str]]) -> Float[np.ndarray, "N"]:
    """Logits."""
    found = [np.zeros(0)]
    for block in blocks(pairs, lambda pair: sum(map(len, pair))):
      examples = [Texts(texts=pair, place=f"that of {pair[0]!r:.40}") for pair in block]
      found.append(self._predictor.outputs(examples) @ self._signs)
    return np.concatenate(found)


def _reranked(
  collection: Collection, ranked: Sequence[list[int]], judge: CrossEncoder, top: int
) -> list[list[int]]:
  """The documents below the `top` keep their places."""
  tops = [numbers[:top] for numbers in ranked]
  texts = texts_at(collection.documents(), {number for numbers in tops for number in numbers})
  asked = zip(collection.queries, tops, strict=True)
  scores = judge.scores((query, texts[number]) for query, numbers in asked for number in numbers)
  by_query = np.split(scores, np.cumsum(list(map(len, tops)))[:-1])
  anew = ranking.rankings(collection.judged, map(Hits, map(np.array, tops), by_query))
  return [first + rest[top:] for first, rest in zip(anew, ranked, strict=True)]


def score_search(
  model: Model, pooling: Pooling, collection: Collection, judge: CrossEncoder | None, top: int
) -> tuple[dict[str, float], Review]:
  """The model's scores, after any reranking of its `top` documents, beside those of BM25."""
  judged, depth = collection.judged, ranking.DEPTH + 1  # One may be the query itself.
  query_prompt, document_prompt = pooling.search_prompts
  queries = np.concatenate([*vectors_of(model, pooling, collection.queries, query_prompt)])
  documents = vectors_of(model, pooling, collection.documents(), document_prompt)
  ranked = ranking.rankings(judged, ranking.nearest(pooling.similarity, queries, documents, depth))
  by_words = keywords.search(collection.queries, collection.documents(), depth)
  stages = {"": ranked, "bm25/": ranking.rankings(judged, by_words)}
  if judge:
    stages |= {"": _reranked(collection, ranked, judge, top), "before_reranking/": ranked}
  scores: dict[str, float] = {"examples": len(judged), "documents": collection.size}
  scores |= {
    prefix + name: value
    for prefix, each in stages.items()
    for name, value in ranking.mean_scores(judged, each).items()
  }
  return scores, ranking.review(collection.queries, judged, stages[""], collection.documents())
