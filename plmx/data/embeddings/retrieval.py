"""Search: queries, documents, and which of them are relevant, as in BEIR's files."""

import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from plmx import files, log
from plmx.data.embeddings.benchmark import Benchmark, Vectors, unit
from plmx.data.knowledge.rows import read_rows
from plmx.data.knowledge.triples import file_called
from plmx.data.task_files.records import as_number
from plmx.data.text_files import read_lines
from plmx.errors import JSON_FAULTS, Error

_RECALLED, _DEPTH = (1, 10, 100), 10
_HEADERS = (("queryid",), ("corpusid", "docid"), ("score", "relevance"))
_SCORES_AT_ONCE = 2**24


class Retrieval(Benchmark):
  """`gains` has, for each query, its relevant documents' numbers and how relevant each is."""

  metric = "ndcg_at_10"

  def __init__(
    self, queries: Sequence[str], documents: Sequence[str], gains: Sequence[Mapping[int, float]]
  ) -> None:
    self.texts, self._gains = [*queries, *documents], gains

  @property
  def scored_texts(self) -> Sequence[str]:
    count, relevant = len(self._gains), {n for gains in self._gains for n in gains}
    return [text for n, text in enumerate(self.texts) if n < count or n - count in relevant]

  def score(self, vectors: Vectors) -> dict[str, float]:
    queries, documents = np.split(unit(vectors), [len(self._gains)])
    rows: list[dict[str, float]] = []
    size = max(_SCORES_AT_ONCE // len(documents), 1)
    for start in range(0, len(queries), size):
      cosines = queries[start : start + size] @ documents.T
      rows += map(_score_query, cosines, self._gains[start : start + size])
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    return {"examples": len(rows), **means}


def _score_query(cosines: np.ndarray, gains: Mapping[int, float]) -> dict[str, float]:
  """Of documents that tie, the irrelevant come first, so a constant model scores lowest."""
  relevant = sorted(gains, key=lambda number: (-cosines[number], gains[number]))
  others = np.delete(cosines, relevant)
  ranks = np.array([1 + n + (~(others < cosines[x])).sum() for n, x in enumerate(relevant)])
  found, best = np.array([gains[x] for x in relevant]), sorted(gains.values())[::-1][:_DEPTH]
  discounted = (found / np.log2(ranks + 1))[ranks <= _DEPTH].sum()
  return {
    **{f"recall_at_{k}": np.mean(ranks <= k) for k in _RECALLED},
    "mrr": 1 / ranks[0],
    "mrr_at_10": (ranks[0] <= _DEPTH) / ranks[0],
    "ndcg_at_10": discounted / (best / np.log2(np.arange(len(best)) + 2)).sum(),
  }


def from_pairs(pairs: Sequence[Sequence[str]]) -> Retrieval:
  """Each first text is to find its second among all the later ones."""
  documents = {text: n for n, text in enumerate(dict.fromkeys(t for p in pairs for t in p[1:]))}
  gains: dict[str, dict[int, float]] = collections.defaultdict(dict)
  for query, answer, *_ in pairs:
    gains[query][documents[answer]] = 1
  return Retrieval(list(gains), list(documents), list(gains.values()))


def record_text(line: str, place: str) -> tuple[str | None, str]:
  """The id of a JSON line, and its text after its title."""
  try:
    record = json.loads(line)
    text, name = record["text"], record.get("_id", record.get("id"))
    if not isinstance(text, str):
      raise TypeError
    text = f"{record.get('title') or ''} {text}".strip()
    f"{name}{text}".encode()  # JSON can spell half a character.
  except JSON_FAULTS:
    raise Error(f"{place}: this is no JSON object with a `text`. Mend or remove it.") from None
  return None if name is None else str(name), text


def _read_texts(folder: Path, name: str) -> dict[str, str]:
  if not (path := file_called(folder, name)):
    raise Error(f"{folder} has no {name}.jsonl. Give a folder in BEIR's layout.")
  found: dict[str, str] = {}
  for number, line in enumerate(read_lines(path), 1):
    if line.strip():
      key, text = record_text(line, f"{path}, line {number}")
      if key is None or found.setdefault(key, text) != text:
        raise Error(f"{path}, line {number}: its _id is missing, or is used twice. Mend it.")
  return found


def is_retrieval(path: files.PathLike) -> bool:
  return Path(path, "qrels").is_dir() or Path(path).parent.name == "qrels"


def read_retrieval(path: files.PathLike, split: str) -> Retrieval:
  """A BEIR folder, whose `split` counts, or one file in its qrels/."""
  qrels = Path(path)
  if Path(path, "qrels").is_dir():
    qrels = file_called(Path(path, "qrels"), split) or Path(path, "qrels", f"{split}.tsv")
  if not qrels.is_file() or not is_retrieval(path):
    raise Error(
      f"There are no judgements at {qrels}. Give a folder with corpus.jsonl, queries.jsonl and "
      f"qrels/{split}.tsv, or another file in qrels/."
    )
  queries, documents = (_read_texts(qrels.parents[1], name) for name in ("queries", "corpus"))
  numbers, absent = {key: n for n, key in enumerate(documents)}, 0
  gains: dict[str, dict[int, float]] = collections.defaultdict(dict)
  columns = ("a query's id", "a document's id", "a score")
  for line, (query, document, score) in read_rows(qrels, columns, _HEADERS):
    if (gain := as_number(score)) is None or query not in queries:
      raise Error(f"{qrels}, line {line}: its query is unknown, or its score no number. Mend it.")
    absent += gain > 0 and document not in numbers
    if gain > 0 and document in numbers:
      gains[query][numbers[document]] = gain
  if not gains:
    raise Error(f"{qrels} names no relevant document of the corpus. Check that they are one set.")
  if absent:
    log.warn(
      f"{absent:,} judgement(s) in {qrels} name a document that is absent, and are left out."
    )
  return Retrieval([queries[key] for key in gains], list(documents.values()), list(gains.values()))
