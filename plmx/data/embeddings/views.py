"""What a contrastive run pulls together: an anchor, its positive, and perhaps a hard negative."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from plmx import log
from plmx.data import ragged
from plmx.data.corpus import Corpus
from plmx.data.task_files import columns, tables
from plmx.data.task_files.records import Options, Table, tidy
from plmx.data.task_files.texts import Texts
from plmx.data.task_rows import Pieces, tokenize
from plmx.data.tokenizer import Tokenizer
from plmx.errors import Error
from plmx.files import PathLike

_NLI = ("entailment", "neutral", "contradiction")
_TRIPLET = (("sent0", "anchor", "query"), ("sent1", "positive"), ("hard_neg", "negative"))
_LABELS = ("gold_label", "label", "score", "is_duplicate", "quality", "relatedness_score")


def _texts(table: Table, keys: Sequence[str]) -> list[Texts]:
  examples = [
    Texts(texts=tuple(tidy(record.text(key)) for key in keys), place=record.place)
    for record in table.records
  ]
  if empty := next((example for example in examples if not all(example.texts)), None):
    raise Error(f"{empty.place}: a sentence is empty. Fill it in, or remove the row.")
  return examples


def _triplets(table: Table, key: str, options: Options) -> list[Texts]:
  """SimCSE's: each hypothesis that a premise entails, with one that contradicts it."""
  by_premise: dict[str, dict[str, list[Texts]]] = collections.defaultdict(dict)
  examples = _texts(table, columns.text_columns(table, dataclasses.replace(options, num_texts=2)))
  for example, label in zip(examples, table.column(key), strict=True):
    by_premise[example.texts[0]].setdefault(str(label).lower(), []).append(example)
  triplets = [
    dataclasses.replace(entailed, texts=(*entailed.texts, against[n % len(against)].texts[1]))
    for labelled in by_premise.values()
    if (against := labelled.get("contradiction"))
    for n, entailed in enumerate(labelled.get("entailment", ()))
  ]
  if not triplets:
    raise Error(
      f"No premise in {table.source} has both an entailment and a contradiction. Add some."
    )
  table.announce(len(triplets), "triplets", f"made of its {len(examples):,} labelled pairs")
  return triplets


def read_views(path: PathLike, options: Options) -> list[Texts]:
  """Sentences, pairs or triplets, by the number of columns; or triplets made of an NLI file."""
  options = dataclasses.replace(options, labelled=False)
  table = tables.read_table(path, options)
  label = table.columns.key(*_LABELS)
  if label and "entailment" in {str(value).lower() for value in table.column(label)}:
    return _triplets(table, label, options)
  if options.text_columns:
    keys = [columns.asked_for(table, "data.text_columns", c) for c in options.text_columns]
  elif all(named := [table.columns.key(*names) for names in _TRIPLET]):
    keys = [key for key in named if key]
  else:
    others = {label, *(table.columns.key(name) for name in columns.ID_NAMES)}
    keys = [
      k for k in table.columns if k not in others and isinstance(table.records[0].get(k), str)
    ]
    if label and len(keys) > 1:
      raise Error(
        f"{table.source} has a {label}, so its pairs are not all alike. Keep those that are, and "
        f"name their columns in data.text_columns. NLI labels must be words: {', '.join(_NLI)}."
      )
  if not 1 <= len(keys) <= 3:
    raise Error(
      f"{table.source} has {len(keys)} columns of text, but a row is a sentence, a pair, or a pair "
      "and a negative. Set data.text_columns."
    )
  unit = ("sentences", "pairs", "triplets")[len(keys) - 1]
  table.announce(len(table.records), unit, f"from the column(s) {', '.join(keys)}")
  return _texts(table, keys)


def take(view: Pieces, rows: Int[np.ndarray, "N"]) -> Pieces:
  texts = [view.texts[n] for n in rows] if view.texts else ()
  return view._replace(starts=view.starts[rows], stops=view.stops[rows], texts=texts)


def file_views(examples: Sequence[Texts], tokenizer: Tokenizer) -> list[Pieces]:
  views = [tokenize(tokenizer, texts) for texts in zip(*(e.texts for e in examples), strict=True)]
  for n in np.flatnonzero(np.any([view.starts == view.stops for view in views], axis=0))[:1]:
    raise Error(f"{examples[n].place}: a sentence has no token. Fill it in, or remove the row.")
  return views


def _ranges(corpus: Corpus, bounds: np.ndarray, which: Int[np.ndarray, "N"]) -> Pieces:
  return Pieces(corpus.tokens, np.zeros((0, 2), int), bounds[which], bounds[which + 1], ())


def corpus_views(corpus: Corpus, documents: Int[np.ndarray, "N"], kind: str) -> list[Pieces]:
  """Of these documents: each sentence; each title with its text; or the two ends of each link.

  A link may lead out of the documents only if they are the smaller part, the held-out one.
  """
  if kind == "sentences":
    bounds = corpus.document_bounds
    sentences = ragged.items_between(bounds[documents], bounds[documents + 1])[1]
    return [_ranges(corpus, corpus.sentence_bounds, sentences)]
  if kind == "titles":
    titles = {n: title for n in documents.tolist() if (title := corpus.titles[n].strip())}
    if len(titles) < len(documents):
      log.info(f"{len(documents) - len(titles):,} document(s) have no title, and make no pair.")
    bodies = _ranges(corpus, corpus.token_bounds, np.array(list(titles), int))
    return [tokenize(corpus.tokenizer, list(titles.values())), bodies]
  bounds = corpus.link_bounds
  owners, places = ragged.items_between(bounds[documents], bounds[documents + 1])
  sources, targets = documents[owners], corpus.links[places]
  is_open = np.isin(targets, documents) | (2 * len(documents) < corpus.num_documents)
  return [_ranges(corpus, corpus.token_bounds, ends[is_open]) for ends in (sources, targets)]
