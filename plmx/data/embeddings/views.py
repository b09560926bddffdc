"""What a contrastive run pulls together: an anchor, its positive, and any hard negatives."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from plmx import log
from plmx.data import tables
from plmx.data.corpus import Corpus
from plmx.data.embeddings import retrieval
from plmx.data.tables import columns
from plmx.data.tables.records import Options, Record, Table
from plmx.data.tables.values import as_number, plain, tidy
from plmx.data.task_files.texts import Texts, read_scores
from plmx.data.task_rows import Pieces, tokenize
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.files import PathLike

_NLI = ("entailment", "neutral", "contradiction")
_ROLES = (columns.ANCHORS, columns.POSITIVES, columns.NEGATIVES)
# A column called `label` may hold classes, whose order means nothing.
_SIMILARITY_NAMES = ("score", "similarity", "relatedness_score", "分数")
_SCORES = ("pos_scores", "neg_scores")  # BGE's.
_NO_OFFSETS = np.zeros((0, 2), int)


def _items(record: Record, key: str) -> list[str]:
  """The one text of a cell, or those that it lists."""
  value = record.nested(key)
  is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
  items = [record.as_text(item, key) for item in value] if is_list else [record.text(key)]
  return list(filter(None, map(tidy, items)))


def unit_of(num_views: int) -> str:
  return {1: "sentences", 2: "pairs", 3: "triplets"}.get(num_views, "pairs with their negatives")


def _score_names(record: Record) -> tuple[str, ...]:
  """BGE has two lists, and sentence-transformers one."""
  return _SCORES if record.key(_SCORES[0]) else ("scores", "label")


def _teacher_scores(record: Record, count: int) -> list[float] | None:
  """Of its `count` positives and negatives."""
  lists = [value for value in map(record.nested, _score_names(record)) if isinstance(value, list)]
  scores = [as_number(item) for value in lists for item in value]
  found = [score for score in scores if score is not None]
  if len(found) == len(scores) == count:
    return found
  if lists and record.key(*_SCORES, "scores"):  # A `label` may list anything.
    raise Error(f"{record.place}: it has {count} passages, but not a score for each. Correct it.")
  return None


def _texts(table: Table, keys: Sequence[str], most: int | None = None) -> list[Texts]:
  """A row for each positive that a record lists. They take its negatives in turn, `most` each."""
  examples, spare, unpaired = [], 0, 0
  has_titles = len(keys) == 2 and plain(keys[0]) == "title"
  for record in table.records:
    cells = [_items(record, key) for key in keys]
    is_empty = [
      not items and record.nested(key) != [] for key, items in zip(keys, cells, strict=True)
    ]
    if has_titles and not all(cells):  # Collections of documents have such, and it is no mistake.
      unpaired += 1
      continue
    if len(keys) > 1 and (not all(cells[:2]) or any(is_empty)):
      raise Error(f"{record.place}: a sentence is empty. Fill it in, or remove the row.")
    count, negatives = max(map(len, cells[:2])), [text for items in cells[2:] for text in items]
    taken = min(len(negatives), most or len(negatives))
    spare += max(len(negatives) - count * taken, 0)
    scores = _teacher_scores(record, len(cells[1]) + len(negatives)) if len(keys) > 1 else None
    for n in range(count):
      chosen = [(n * taken + k) % len(negatives) for k in range(taken)]
      texts = *(items[n % len(items)] for items in cells[:2]), *(negatives[k] for k in chosen)
      label = scores and (scores[n % len(cells[1])], *(scores[len(cells[1]) + k] for k in chosen))
      examples.append(Texts(texts=texts, label=label, place=record.place))
  if unpaired:
    log.info(f"{unpaired:,} document(s) of {table.source} lack a title or a text, so make no pair.")
  if spare:
    log.warn(
      f"A positive takes {most} hard negative(s) (data.negatives), so {spare:,} more in "
      f"{table.source} are unused."
    )
  if not examples:
    raise Error(f"{table.source} has no text. Give a file that does.")
  if odd := next((e for e in examples if (e.label is None) != (examples[0].label is None)), None):
    raise Error(f"{odd.place}: only some rows have a teacher's scores. Give them for all or none.")
  return examples


def _triplets(table: Table, keys: Sequence[str], label: str) -> list[Texts]:
  """SimCSE's: each hypothesis that a premise entails, with one that contradicts it."""
  by_premise: dict[str, dict[str, list[Texts]]] = collections.defaultdict(dict)
  for record in table.records:
    for example in _texts(dataclasses.replace(table, records=[record]), keys):
      by_premise[example.texts[0]].setdefault(str(record.get(label)).lower(), []).append(example)
  triplets = [
    dataclasses.replace(entailed, texts=(*entailed.texts, against[n % len(against)].texts[1]))
    for labelled in by_premise.values()
    if (against := labelled.get("contradiction"))
    for n, entailed in enumerate(labelled.get("entailment", ()))
  ]
  if not triplets:
    raise Error(f"No premise in {table.source} has an entailment and a contradiction. Add some.")
  return triplets


def _guess_columns(table: Table) -> tuple[list[str], str | None]:
  """The texts, and the column that says how alike they are, if any does."""
  roles = [table.columns.key(*names) for names in _ROLES]
  numbered = [key for key in table.columns if re.fullmatch(r"negative_?\d+", plain(key))]
  named = list(dict.fromkeys(filter(None, [*roles, *numbered])))
  if roles[0] and table.columns.key(*columns.POSITIVES[:4]):  # These say that the pairs are alike.
    return named, None
  others = columns.unused(table, ())
  labels = [key for key in others if columns.is_like_a_label(table, key) and len(others) > 1]
  filled = {key: list(filter(None, table.sample(key))) for key in others if key not in labels}
  keys = [key for key, values in filled.items() if columns.wordiness(values)]
  keys = named if roles[0] and roles[1] else keys or others
  if len(keys) > 3 and keys != named:
    raise Error(
      f"{table.source} has {len(keys)} columns of text, but a row is a sentence, a pair, or a pair "
      "and its negatives. Set data.text_columns."
    )
  if not labels or len(keys) < 2:
    return keys, None
  if not (roles[2] or numbered) and (score := table.columns.key(*_SIMILARITY_NAMES)):
    return keys, score
  raise Error(
    f"{table.source} has a label or a score in the column {labels[0]}, so its pairs may not all "
    "be alike. If a higher number means more alike, name it in data.label_column. Or keep the "
    "pairs that are, and name their columns in data.text_columns. NLI labels must be words: "
    f"{', '.join(_NLI)}."
  )


def of_table(table: Table, options: Options, most_negatives: int | None = None) -> list[Texts]:
  """Sentences, or pairs with any negatives, by the columns; or triplets made of an NLI file.

  A row's `label` is None, a scored pair's number, or a teacher's score for each of its later texts.
  """
  unlabelled = dataclasses.replace(options, labelled=False)
  label, given = table.columns.key(*columns.CLASS_NAMES), columns.given_texts(table, unlabelled)
  if label and "entailment" in {str(value).lower() for value in table.column(label)}:
    keys = columns.text_columns(table, dataclasses.replace(unlabelled, num_texts=2))
    examples, details = _triplets(table, keys, label), f"from {len(table.records):,} labelled pairs"
    keys.append(label)
  else:
    keys, score = (
      (given, options.label_column) if given or options.label_column else _guess_columns(table)
    )
    if score is not None:
      scored = dataclasses.replace(options, labelled=True, num_texts=2, label_column=score)
      return read_scores(table, scored)
    examples, details = _texts(table, keys, most_negatives), f"from the column(s) {', '.join(keys)}"
    if examples[0].label is not None:
      scores = list(filter(None, map(table.columns.key, _score_names(table.records[0]))))
      keys, details = [*keys, *scores], f"{details}, with a teacher's {' and '.join(scores)}"
  unit = unit_of(max(len(example.texts) for example in examples))
  columns.announce(table, f"{len(examples):,} {unit}", details, keys, is_chosen=bool(given))
  return examples


def read_views(path: PathLike, options: Options, most_negatives: int | None = None) -> list[Texts]:
  """Those of a table, or the training pairs of a BEIR folder."""
  if retrieval.is_retrieval(path):
    pairs = retrieval.Collection(path, "train", options.encoding).pairs
    return [Texts(texts=pair, place=f"{path}, {pair[0]!r:.40}") for pair in pairs if all(pair)]
  table = tables.read_table(path, dataclasses.replace(options, labelled=False))
  return of_table(table, options, most_negatives)


def take(view: Pieces, rows: Int[np.ndarray, "N"]) -> Pieces:
  texts = [view.texts[n] for n in rows] if view.texts else ()
  return view._replace(starts=view.starts[rows], stops=view.stops[rows], texts=texts)


def file_views(examples: Sequence[Texts], tokenizer: Tokenizer) -> list[Pieces]:
  """A row with fewer negatives than others has copies of its positive in their place."""
  count = max(len(example.texts) for example in examples)
  rows = (e.texts + e.texts[1:2] * (count - len(e.texts)) for e in examples)
  views = [tokenize(tokenizer, texts) for texts in zip(*rows, strict=True)]
  if (is_empty := np.any([view.starts == view.stops for view in views], axis=0)).any():
    place = examples[is_empty.argmax()].place
    raise Error(f"{place}: a sentence has no token. Fill it in, or remove the row.")
  return views


def file_scores(examples: Sequence[Texts]) -> Float[np.ndarray, "N *W"] | None:
  """That of each scored pair, or a teacher's for each of a row's later views."""
  labels = [example.label for example in examples]
  if not isinstance(labels[0], tuple):
    return None if labels[0] is None else np.array(labels, np.float32)
  count = max(map(len, labels))
  return np.array([own + (0.0,) * (count - len(own)) for own in labels], np.float32)


def _documents(corpus: Corpus, which: Int[np.ndarray, "N"]) -> Pieces:
  _, starts, stops = corpus.texts(which)
  return Pieces(corpus.tokens, _NO_OFFSETS, starts, stops, ())


def link_ends(
  corpus: Corpus, links: Int[np.ndarray, "N"]
) -> tuple[Int[np.ndarray, "N"], Int[np.ndarray, "N"]]:
  """The documents that these links lead from, and to."""
  return np.searchsorted(corpus.link_bounds, links, "right") - 1, corpus.links[links]


def count_items(corpus: Corpus, kind: str) -> int:
  """An item is what may give a row: a sentence, a document for its title, or a link."""
  counts = {
    "sentences": len(corpus.sentence_bounds) - 1,
    "titles": corpus.num_documents,
    "links": len(corpus.links),
  }
  return counts[kind]


def corpus_views(
  corpus: Corpus, items: Int[np.ndarray, "N"], kind: str, left_out: Int[np.ndarray, "M"]
) -> list[Pieces]:
  """Each sentence; each title with its text; or the two ends of each link.

  No pair holds one of the documents that are `left_out`, and a document without a title makes none.
  """
  if kind == "sentences":
    bounds = corpus.sentence_bounds
    return [Pieces(corpus.tokens, _NO_OFFSETS, bounds[items], bounds[items + 1], ())]
  if kind == "titles":
    documents = items[~np.isin(items, left_out)].tolist()
    titles = {n: title for n in documents if (title := corpus.titles[n].strip())}
    bodies = _documents(corpus, np.array(list(titles), int))
    return [tokenize(corpus.tokenizer, list(titles.values())), bodies]
  ends = np.stack(link_ends(corpus, items))
  return [_documents(corpus, end) for end in ends[:, ~np.isin(ends, left_out).any(0)]]
