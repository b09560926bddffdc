"""`plmx mine`: for each query, the wrong passages that an embedder finds nearest."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plmx import files, log
from plmx.data.embeddings import ranking, retrieval, views
from plmx.data.embeddings.passages import Passages
from plmx.data.tables.records import Options
from plmx.errors import Error
from plmx.inference.model import Model
from plmx.inference.search import CrossEncoder, texts_at, vectors_of

Groups = dict[str, list[str]]  # Texts by their query.
Stream = Callable[[], Iterable[str]]


def _read(data: str, corpus: str | None, options: Options) -> tuple[Groups, Stream]:
  """Each query's positives, and the passages among which to look."""
  if retrieval.is_retrieval(data):
    collection = retrieval.Collection(data, "train", options.encoding)
    rows: list[Any] = collection.pairs
    passages: Stream = collection.documents
  else:
    examples = views.read_views(data, options)
    if len(examples[0].texts) < 2 or isinstance(examples[0].label, float):
      raise Error(f"{data} has no queries with their positives. Give a file of such pairs.")
    rows = [example.texts for example in examples]
    passages = dict.fromkeys(text for row in rows for text in row[1:]).keys
  if corpus:
    others = Passages(corpus, Options(encoding=options.encoding))
    passages = functools.partial(_texts_of, others)
  positives = collections.defaultdict(list)
  for query, positive in dict.fromkeys(row[:2] for row in rows):
    positives[query].append(positive)
  return positives, passages


def _texts_of(passages: Passages) -> Iterator[str]:
  return (passage.texts[0] for passage in passages)


def hard_negatives(
  model: Model, positives: Groups, passages: Stream, count: int, margin: float
) -> Groups:
  """The nearest first. One within `margin` of a query's farthest positive is likely one itself."""
  pooling = model.pooling()
  similarity, (query_prompt, document_prompt) = pooling.similarity, pooling.search_prompts
  queries = np.concatenate([*vectors_of(model, pooling, positives, query_prompt)])
  answers = itertools.chain.from_iterable(
    vectors_of(model, pooling, itertools.chain(*positives.values()), document_prompt)
  )
  farthest = np.array(
    [
      ranking.closeness(similarity, query[None], np.stack([next(answers) for _ in own])).min()
      for query, own in zip(queries, positives.values(), strict=True)
    ]
  )
  documents = vectors_of(model, pooling, passages(), document_prompt)
  depth = 2 * count + 2  # Some will be copies, or blank.
  hits = ranking.nearest(similarity, queries, documents, depth, farthest - margin * abs(farthest))
  texts = texts_at(passages(), {number for found in hits for number in found.numbers.tolist()})
  negatives = {}
  for (query, own), found in zip(positives.items(), hits, strict=True):
    nearest = dict.fromkeys(
      texts[n] for n in found.numbers[np.lexsort((found.numbers, -found.scores))]
    )
    negatives[query] = [text for text in nearest if text not in ("", query, *own)][:count]
  return negatives


def _with_scores(records: list[dict[str, Any]], teacher: CrossEncoder) -> list[dict[str, Any]]:
  pairs = ((r["query"], text) for r in records for text in (*r["pos"], *r["neg"]))
  scores = iter(teacher.scores(pairs).tolist())
  return [
    record | {f"{role}_scores": [next(scores) for _ in record[role]] for role in ("pos", "neg")}
    for record in records
  ]


def mine(
  model: Model,
  data: str,
  output: Path,
  *,
  corpus: str | None,
  options: Options,
  count: int,
  margin: float,
  teacher: CrossEncoder | None,
) -> dict[str, Any]:
  with files.new_file(output) as draft, open(draft, "w", encoding="utf-8") as file:
    positives, passages = _read(data, corpus, options)
    negatives = hard_negatives(model, positives, passages, count, margin)
    records = [{"query": q, "pos": own, "neg": negatives[q]} for q, own in positives.items()]
    for record in _with_scores(records, teacher) if teacher else records:
      print(files.to_json(record), file=file)
  if short := sum(len(found) < count for found in negatives.values()):
    log.warn(f"{short:,} queries have fewer than {count} negatives. --corpus can add passages.")
  total = sum(map(len, negatives.values()))
  return {"output": str(output), "queries": len(positives), "negatives": total}
