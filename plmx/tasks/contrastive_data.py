"""From the `data.*` settings to the texts that embeddings are trained, chosen and tested on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plmx import log
from plmx.data.corpus import is_corpus
from plmx.data.embeddings import retrieval, views
from plmx.data.embeddings.benchmark import Benchmark
from plmx.data.embeddings.similarity import read_similarity
from plmx.data.task_files import splits
from plmx.data.task_files.records import Options
from plmx.data.task_rows import Pieces
from plmx.data.tokenizer import Tokenizer
from plmx.data_pipelines import sample
from plmx.data_pipelines.cache import open_corpus
from plmx.errors import Error
from plmx.tasks.finetuning.splits import reading_options
from plmx.tasks.text import new_tokenizer

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 1000


class Data(NamedTuple):
  tokenizer: Tokenizer
  views: Sequence[Pieces]  # One for single sentences, two for pairs and three for triplets.
  dev: Benchmark | None
  test: Benchmark | None


def _benchmark(path: Any, split: str) -> Benchmark | None:
  if path and retrieval.is_retrieval(path):
    return retrieval.read_retrieval(path, split)
  return read_similarity(path, Options()) if path else None


def _from_file(config: Any, tokenizer: Tokenizer | None) -> tuple[Tokenizer, list[Pieces], list]:
  examples = views.read_views(config.data.path, reading_options(config.data))
  held_out = examples[:0]
  if not config.data.eval_path and len(examples[0].texts) > 1:
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(examples))
    examples, held_out = splits.split_off(examples, share, 0)
  tokenizer = tokenizer or new_tokenizer(config, examples)
  return tokenizer, views.file_views(examples, tokenizer), [e.texts for e in held_out]


def _from_corpus(config: Any, tokenizer: Tokenizer | None) -> tuple[Tokenizer, list[Pieces], list]:
  data = config.data
  corpus = open_corpus(data.path, tokenizer, config.model.vocab_size, data.tokenizer_kind)
  train, pairs = np.arange(corpus.num_documents), []
  if not data.eval_path and data.views != "sentences":
    train, held_out = corpus.split(_HELD_OUT_SHARE)
    sides = views.corpus_views(corpus, held_out, data.views)
    for n in range(0, len(sides[0].starts), len(sides[0].starts) // _MOST_HELD_OUT + 1):
      ids = (side.ids[side.starts[n] : side.stops[n]][: data.seq_len].tolist() for side in sides)
      pairs.append(list(map(corpus.tokenizer.backend.decode, ids)))
  return corpus.tokenizer, views.corpus_views(corpus, train, data.views), pairs


def load_data(config: Any, tokenizer: Tokenizer | None) -> Data:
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
  dev, test = _benchmark(data.eval_path, "dev"), _benchmark(data.test_path, "test")
  tokenizer, found, pairs = (_from_file if data.views == "columns" else _from_corpus)(
    config, tokenizer
  )
  if len(found[0].starts) < 2:
    raise Error(
      f"{data.path} gives {len(found[0].starts)} row(s) with data.views={data.views}, but a "
      "contrast needs others to tell each from. Add more, or change data.views."
    )
  if pairs:
    log.info(f"data.eval_path is unset, so {len(pairs):,} pairs are held out, to be searched for.")
  elif not dev:
    log.warn(
      "data.eval_path is unset, so the last weights are kept. STS-B's dev file would choose."
    )
  return Data(tokenizer, found, dev or (retrieval.from_pairs(pairs) if pairs else None), test)
