"""From the `data.*` settings to the documents that a task trains and evaluates on."""

from typing import Any

import numpy as np

from plmx import log
from plmx.data.chunks import Documents
from plmx.data.tokenizer import Tokenizer
from plmx.data_pipelines.cache import open_corpus
from plmx.errors import Error

_RULE = "=" * 79


def open_documents(config: Any, tokenizer: Tokenizer | None) -> tuple[Documents, Documents]:
  """The training documents and the held-out ones."""
  data = config.data
  if data.path is None:
    log.info(
      f"{_RULE}\nUSING THE BUILT-IN SAMPLE: Python's docstrings and some model-written Chinese.\n"
      f"It shows that plmx runs, but is far too small to train a useful model.\n"
      f"For your own text, add --config.data.path=FILES\n{_RULE}"
    )
  corpus = open_corpus(data.path, tokenizer, config.model.vocab_size)
  if data.eval_path is not None:
    other = open_corpus(data.eval_path, corpus.tokenizer)
    return Documents(corpus, np.arange(corpus.num_documents)), Documents(
      other, np.arange(other.num_documents)
    )
  train, held_out = corpus.split(data.eval_fraction)
  if not len(train):
    raise Error(
      f"{corpus.name} has too few documents: {corpus.num_documents}, which leaves none to train on "
      f"after {len(held_out)} are held out. Split the text into documents, with a blank line "
      "between them, or set data.eval_path."
    )
  return Documents(corpus, train), Documents(corpus, held_out)
