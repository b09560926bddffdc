"""From the `data.*` settings to the texts that embeddings are trained, chosen and tested on."""

import filecmp
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from plmx import log
from plmx.config.defaults import Config
from plmx.data import overlap, ragged
from plmx.data.corpus import Corpus, is_corpus
from plmx.data.embeddings import retrieval, views
from plmx.data.embeddings.benchmark import Benchmark
from plmx.data.embeddings.similarity import Pair, Similarity, read_similarity
from plmx.data.random import shuffled
from plmx.data.tables.records import Options
from plmx.data.task_files import splits
from plmx.data.task_files.texts import Texts
from plmx.data.task_rows import Pieces, tokenize
from plmx.data.tokenizers import Tokenizer
from plmx.data_pipelines import sample
from plmx.data_pipelines.cache import open_corpus
from plmx.errors import Error
from plmx.tasks import leaks
from plmx.tasks.finetuning.splits import reading_options
from plmx.tasks.text import new_tokenizer

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 1000
_NO_DOCUMENTS = np.zeros(0, int)
_ITEMS = {"sentences": "sentences", "titles": "documents", "links": "links"}  # By data.views.


class Parts(NamedTuple):
  """A corpus that is read a random part at a time, so that a start need not read it all."""

  in_an_epoch: int
  views: Callable[[int], list[Pieces]]  # Of a part, by its number over all epochs.


class Data(NamedTuple):
  tokenizer: Tokenizer
  views: Sequence[Pieces]  # One for single sentences, two for pairs, and one for each negative.
  scores: np.ndarray | None  # As `views.file_scores` gives them.
  dev: Benchmark | None
  test: Benchmark | None
  parts: Parts | None  # If there are several, `views` are the first one's.
  fingerprint: str | None  # Of a corpus, whose tokens are then not read to make one.

  @property
  def has_scored_pairs(self) -> bool:
    return self.scores is not None and self.scores.ndim == 1


class _Source(NamedTuple):
  tokenizer: Tokenizer
  views: list[Pieces]
  pairs: list[Any]  # The texts of those that are held out.
  scored: list[overlap.Ranges]  # The tokens of their anchors and positives.
  scores: np.ndarray | None = None
  golds: Sequence[float] = ()  # Of the held-out pairs, if they are scored ones.
  parts: Parts | None = None
  fingerprint: str | None = None


def _ranges(pieces: Pieces) -> overlap.Ranges:
  return overlap.Ranges(pieces.ids, pieces.starts, pieces.stops)


def _benchmark(path: Any, split: str, encoding: str | None) -> Benchmark | None:
  if path and retrieval.is_retrieval(path):
    return retrieval.read_retrieval(path, split, encoding)
  return read_similarity(path, Options(encoding=encoding)) if path else None


def _families(examples: Sequence[Texts], tokenizer: Tokenizer, most: float) -> list[int]:
  """A number for each pair, which those that share an anchor or a positive have in common.

  Such chains can join most of a file. A family of over `most` pairs is parted by anchor.
  """
  import scipy.sparse.csgraph

  keys = overlap.text_keys(tokenizer, (text for e in examples for text in e.texts[:2]))
  numbers = {key: n for n, key in enumerate(dict.fromkeys(keys.values()))}
  anchors, positives = np.array([[numbers[keys[t]] for t in e.texts[:2]] for e in examples]).T
  size = len(numbers)
  graph = scipy.sparse.coo_array((np.ones(len(anchors)), (anchors, positives)), (size, size))
  families = scipy.sparse.csgraph.connected_components(graph, directed=False)[1][anchors]
  return np.where(np.bincount(families)[families] > most, size + anchors, families).tolist()


def _from_file(config: Config, tokenizer: Tokenizer | None) -> _Source:
  examples = views.read_views(config.data.path, reading_options(config.data), config.data.negatives)
  held_out, families = examples[:0], None
  if not config.data.eval_path and len(examples[0].texts) > 1:
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(examples))
    if config.data.drop_overlap:  # Holding out whole families leaves less to drop.
      comparing = tokenizer or new_tokenizer(config, examples)
      families = _families(examples, comparing, share * len(examples))
    examples, held_out = splits.split_off(examples, share, 0, families)
  tokenizer = tokenizer or new_tokenizer(config, examples)
  scored = [_ranges(tokenize(tokenizer, [text for e in held_out for text in e.texts[:2]]))]
  pairs = [example.texts for example in held_out]
  golds = [example.label for example in held_out if isinstance(example.label, float)]
  trained = views.file_views(examples, tokenizer)
  scores = views.file_scores(examples)
  return _Source(tokenizer, trained, pairs, scored if pairs else [], scores, golds)


def _items_of_part(seed: int, total: int, count: int, number: int) -> Int[np.ndarray, "N"]:
  """Every `count` parts share out the `total` items anew."""
  if count == 1:
    return np.arange(total)
  places = np.arange(number * total // count, (number + 1) * total // count)
  return np.sort(shuffled(seed, places, total))


def _rarest_links(
  corpus: Corpus, links: Int[np.ndarray, "N"], sample: Int[np.ndarray, "M"]
) -> Int[np.ndarray, "K"]:
  """Each source's link to the target that the `sample` of links names least.

  Training loses every link to that target.
  """
  (sources, targets), named = views.link_ends(corpus, links), np.sort(corpus.links[sample])
  counts = np.searchsorted(named, targets, "right") - np.searchsorted(named, targets)
  order = np.lexsort((counts, sources))
  return links[order[np.diff(sources[order], prepend=-1) > 0]]


def _held_out_views(
  corpus: Corpus, documents: Int[np.ndarray, "N"], data: Config, sample: Int[np.ndarray, "M"]
) -> list[Pieces]:
  items = documents
  if data.views == "links":
    bounds = corpus.link_bounds
    _, items = ragged.items_between(bounds[documents], bounds[documents + 1])
    if data.drop_overlap:
      items = _rarest_links(corpus, items, sample)
  sides = views.corpus_views(corpus, items, data.views, _NO_DOCUMENTS)
  count = len(sides[0].starts)
  return [views.take(side, np.arange(0, count, count // _MOST_HELD_OUT + 1)) for side in sides]


def _from_corpus(config: Config, tokenizer: Tokenizer | None) -> _Source:
  data = config.data
  corpus = open_corpus(
    data.path, tokenizer, config.model.vocab_size, data.tokenizer_kind, data.encoding
  )
  total = views.count_items(corpus, data.views)
  size = max(data.rows_at_once or total, config.batch_size)
  count = max(math.ceil(total / size), 1)
  held_out, pairs, scored = _NO_DOCUMENTS, [], []
  if not data.eval_path and data.views != "sentences":
    _, held_out = corpus.split(_HELD_OUT_SHARE)
    sides = _held_out_views(corpus, held_out, data, _items_of_part(0, total, count, 0))
    for n in range(len(sides[0].starts)):
      ids = (side.ids[side.starts[n] : side.stops[n]][: data.seq_len].tolist() for side in sides)
      pairs.append(list(map(corpus.tokenizer.backend.decode, ids)))
    scored = list(map(_ranges, sides))

  def part(number: int) -> list[Pieces]:
    items = _items_of_part(config.seed, total, count, number)
    return views.corpus_views(corpus, items, data.views, held_out)

  fingerprint = corpus.fingerprint if data.rows_at_once else None
  source = _Source(corpus.tokenizer, part(0), pairs, scored, fingerprint=fingerprint)
  rows = len(source.views[0].starts)
  if count == 1:
    log.info(f"The {total:,} {_ITEMS[data.views]} of {corpus.name} give {rows:,} training rows.")
    return source
  log.info(
    f"The {total:,} {_ITEMS[data.views]} of {corpus.name} are read in {count:,} random parts "
    f"(data.rows_at_once). The first gives {rows:,} training rows, and the counts below are its."
  )
  return source._replace(parts=Parts(count, part))


def _is_copy(path: Any, other: Any) -> bool:
  are_files = all(name and os.path.isfile(name) for name in (path, other))
  return are_files and filecmp.cmp(path, other, shallow=False)


def _scored_texts(
  data: Config, source: _Source, given: dict[str, Benchmark | None]
) -> list[overlap.Ranges]:
  scored = list(source.scored)
  for key, benchmark in given.items():
    if benchmark and _is_copy(data.path, data[key]):
      leaks.announce_training_scores(f"data.{key}")
    elif benchmark:
      scored.append(_ranges(tokenize(source.tokenizer, benchmark.scored_texts)))
  return scored


def _is_scored(rows: Sequence[Pieces], scored: Sequence[overlap.Ranges]) -> Bool[np.ndarray, "N"]:
  """Whether a row holds a scored text, in any of its places."""
  return np.any([overlap.among(_ranges(view), scored) for view in rows], axis=0)


def _taken(data: Config, rows: Sequence[Pieces], kept: Int[np.ndarray, "N"]) -> list[Pieces]:
  if len(kept) < 2:
    raise Error(
      f"{data.path} gives {len(kept)} row(s) with data.views={data.views}, but a contrast needs "
      "others to tell each from. Add more, or change data.views."
    )
  return [views.take(view, kept) for view in rows]


def _without_scored(data: Config, parts: Parts, scored: Sequence[overlap.Ranges]) -> Parts:
  def part(number: int) -> list[Pieces]:
    rows = parts.views(number)
    return _taken(data, rows, np.flatnonzero(~_is_scored(rows, scored)))

  return parts._replace(views=part)


def _held_out(source: _Source) -> Benchmark | None:
  if source.golds:
    pairs = [Pair(a, b, gold, "") for (a, b), gold in zip(source.pairs, source.golds, strict=True)]
    return Similarity({"held out": pairs}, "held out")
  return retrieval.from_pairs(source.pairs) if source.pairs else None


def load_data(config: Config, tokenizer: Tokenizer | None) -> Data:
  """With no `data.eval_path`, some pairs are held out, and scored by how well they are found."""
  data = config.data
  if data.path is None:
    sample.announce(
      "Python's docstrings.",
      "It shows that plmx runs, but is far too small to train useful embeddings.",
      "For your own text, add --config.data.path=FILE",
    )
    if config.task.hinge_weight:
      log.info("The sample has no hard negatives, so task.hinge_weight is 0.")
      config.task.hinge_weight = 0.0
  if data.views == "columns" and (data.path is None or is_corpus(data.path)):
    data.views = "sentences"
  dev = _benchmark(data.eval_path, "dev", data.encoding)
  test = _benchmark(data.test_path, "test", data.encoding)
  source = (_from_file if data.views == "columns" else _from_corpus)(config, tokenizer)
  tokenizer, pairs = source.tokenizer, source.pairs
  scored = _scored_texts(data, source, {"eval_path": dev, "test_path": test})
  unit = views.unit_of(len(source.views))
  kept = leaks.rows_to_train_on(_is_scored(source.views, scored), data.drop_overlap, unit)
  found = _taken(data, source.views, kept)
  parts = source.parts and _without_scored(data, source.parts, scored if data.drop_overlap else [])
  if pairs:
    log.info(f"data.eval_path is unset, so {len(pairs):,} pairs are held out, to be scored.")
  elif not dev:
    log.warn(
      "data.eval_path is unset, so the last weights are kept. STS-B's dev file would choose."
    )
  scores = None if source.scores is None else source.scores[kept]
  return Data(tokenizer, found, scores, dev or _held_out(source), test, parts, source.fingerprint)
