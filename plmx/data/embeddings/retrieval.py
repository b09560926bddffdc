"""Search: queries, documents, and which of them are relevant, as in BEIR's files."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from plmx import files, log
from plmx.data import tables
from plmx.data.embeddings import ranking
from plmx.data.embeddings.benchmark import Benchmark, Vectors
from plmx.data.embeddings.passages import Passages
from plmx.data.embeddings.ranking import Judged
from plmx.data.knowledge.triples import file_called
from plmx.data.tables.records import Options
from plmx.data.tables.values import as_number
from plmx.data.text_files import Source
from plmx.errors import Error

_JUDGEMENT = {"query-id": ("qid",), "corpus-id": ("docid",), "score": ("relevance",)}


class Retrieval(Benchmark):
  """A search whose texts are in memory, as a run's evaluation needs them."""

  metric = "ndcg_at_10"
  similarity = "cosine"

  def __init__(
    self, queries: Sequence[str], documents: Sequence[str], judged: Sequence[Judged]
  ) -> None:
    self.texts, self.num_queries, self._judged = [*queries, *documents], len(queries), judged

  @property
  def scored_texts(self) -> Sequence[str]:
    count, relevant = self.num_queries, {n for query in self._judged for n in query.gains}
    return [text for n, text in enumerate(self.texts) if n < count or n - count in relevant]

  def score(self, vectors: Vectors) -> dict[str, float]:
    queries, documents = np.split(vectors, [self.num_queries])
    hits = ranking.nearest(self.similarity, queries, [documents], ranking.DEPTH + 1)
    ranked = ranking.rankings(self._judged, hits)
    return {"examples": len(queries), **ranking.mean_scores(self._judged, ranked)}


def from_pairs(pairs: Sequence[Sequence[str]]) -> Retrieval:
  """Each first text is to find its second among all the later ones, other than itself."""
  documents = {text: n for n, text in enumerate(dict.fromkeys(t for p in pairs for t in p[1:]))}
  gains: dict[str, dict[int, float]] = collections.defaultdict(dict)
  for query, answer, *_ in pairs:
    gains[query][documents[answer]] = 1
  selves = (None if documents.get(q) in gains[q] else documents.get(q) for q in gains)
  return Retrieval(list(gains), list(documents), list(map(Judged, gains.values(), selves)))


def is_retrieval(path: files.PathLike) -> bool:
  return Path(path, "qrels").is_dir() or Path(path).parent.name == "qrels"


def qrels_of(path: files.PathLike, split: str) -> Path:
  """In a BEIR folder, whose `split` counts. `path` may also be one file in its qrels/."""
  if Path(path, "qrels").is_dir():
    return file_called(Path(path, "qrels"), split) or Path(path, "qrels", f"{split}.tsv")
  return Path(path)


def _open(folder: Path, name: str, encoding: str | None) -> Passages:
  if not (path := file_called(folder, name)):
    raise Error(f"{folder} has no {name}.jsonl. Give a folder in BEIR's layout.")
  return Passages(path, Options(encoding=encoding))


def _by_id(
  passages: Passages, wanted: set[str] | None = None
) -> tuple[dict[str, tuple[int, str]], set[int], int]:
  """The number and text of each wanted id, the rows that only repeat one, and the others' count."""
  found: dict[str, tuple[int, str]] = {}
  repeats, count = set[int](), 0
  for row, passage in enumerate(passages):
    key, (text,) = str(passage.id), passage.texts
    if passage.id is None or (key in found and found[key][1] != text):
      raise Error(f"{passage.place}: its _id is missing, or is used twice. Correct it.")
    if key in found:
      repeats.add(row)
      continue
    if wanted is None or key in wanted:
      found[key] = count, text
    count += 1
  return found, repeats, count


class Collection:
  """A BEIR folder. It holds the queries and their relevant documents, and streams the others."""

  def __init__(self, path: files.PathLike, split: str, encoding: str | None = None) -> None:
    qrels = qrels_of(path, split)
    if not qrels.is_file() or not is_retrieval(path):
      raise Error(
        f"There are no judgements at {qrels}. Give a folder with corpus.jsonl, queries.jsonl and "
        f"qrels/{split}.tsv, or another file in qrels/."
      )
    queries, _, _ = _by_id(_open(qrels.parents[1], "queries", encoding))
    gains: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for place, (query, document, score) in tables.read_fields(Source(qrels, encoding), _JUDGEMENT):
      if (gain := as_number(score)) is None or query not in queries:
        raise Error(f"{place}: its query is unknown, or its score no number. Correct it.")
      relevant = gains[query]  # One with no relevant document counts too, as in trec_eval.
      if gain > 0:
        relevant[document] = gain

    self._passages = _open(qrels.parents[1], "corpus", encoding)
    named = [document for relevant in gains.values() for document in relevant]
    known, self._repeats, self.size = _by_id(self._passages, {*named, *gains})
    if not any(document in known for document in named):
      raise Error(f"{qrels} names no relevant document of the corpus. Check that they are one set.")
    if absent := sum(document not in known for document in named):
      log.warn(f"{absent:,} judgement(s) in {qrels} name an absent document, and count as missed.")

    def judged(key: str) -> Judged:
      relevant = enumerate(gains[key].items(), start=self.size)
      by_number = {known.get(document, (beyond,))[0]: gain for beyond, (document, gain) in relevant}
      # A set may also give a query the id of its answer, which is another text.
      is_answer = key in known and key in gains[key] and known[key][1] != queries[key][1]
      return Judged(by_number, known[key][0] if key in known and not is_answer else None)

    self.queries, self.judged = [queries[key][1] for key in gains], list(map(judged, gains))
    self.pairs = [(queries[q][1], known[d][1]) for q in gains for d in gains[q] if d in known]

  def documents(self) -> Iterator[str]:
    return (p.texts[0] for row, p in enumerate(self._passages) if row not in self._repeats)


def read_retrieval(path: files.PathLike, split: str, encoding: str | None = None) -> Retrieval:
  collection = Collection(path, split, encoding)
  return Retrieval(collection.queries, list(collection.documents()), collection.judged)
