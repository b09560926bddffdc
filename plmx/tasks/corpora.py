"""From the `data.*` settings to the documents that a task trains and evaluates on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plmx import log
from plmx.data.chunks import Documents
from plmx.data.sampler import Recipe, Sampler
from plmx.data.tokenizer import Tokenizer
from plmx.data_pipelines.cache import open_corpus
from plmx.errors import Error

EVAL_SEED = 0  # Not the run's seed, so that any two runs are scored on the same masks.
_RULE = "=" * 79


def _open_documents(config: Any, tokenizer: Tokenizer | None) -> tuple[Documents, Documents]:
  """The training documents and the held-out ones."""
  data = config.data
  if data.path is None:
    log.info(
      f"{_RULE}\nUSING THE BUILT-IN SAMPLE: Python's docstrings and some model-written Chinese.\n"
      f"It shows that plmx runs, but is far too small to train a useful model.\n"
      f"For your own text, add --config.data.path=FILES\n{_RULE}"
    )
  corpus = open_corpus(data.path, tokenizer, config.model.vocab_size, data.tokenizer_kind)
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


class Corpora:
  """A run's text. `train`, `held_out` and `weights` have an entry for each corpus."""

  def __init__(self, config: Any, tokenizer: Tokenizer | None) -> None:
    train, held_out = _open_documents(config, tokenizer)
    self.train, self.held_out, self.weights = (train,), (held_out,), (1.0,)
    self.tokenizer = train.corpus.tokenizer

  def samplers(self, recipe: Recipe, seed: int) -> tuple[Sampler, Sampler]:
    """For training and for evaluation."""
    return Sampler(self.train[0], recipe, seed), Sampler(self.held_out[0], recipe, EVAL_SEED)

  def fingerprints(self) -> Mapping[str, str]:
    return {
      "data.path": self.train[0].corpus.fingerprint,
      "data.eval_path": self.held_out[0].corpus.fingerprint,
    }
