"""From the `data.*` settings to the documents that a task trains and evaluates on."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from plmx import log
from plmx.config.defaults import Config
from plmx.data import overlap
from plmx.data.corpus import Corpus
from plmx.data.pretraining.chunks import Documents
from plmx.data.pretraining.pairs import check_balance
from plmx.data.pretraining.sampler import Mixture, RowSource, Sampler, SamplerConfig
from plmx.data.tokenizers import Tokenizer
from plmx.data_pipelines.cache import open_corpus, shared_tokenizer
from plmx.errors import Error
from plmx.tasks import leaks

EVAL_SEED = 0  # Not the run's seed, so that any two runs are scored on the same masks.
_SEEDS_APART = 1 << 40  # Between the corpora of a mixture, so that they share no masks or dropout.


def _paths(setting: Any) -> list[Any]:
  """A list, or names with commas between them. A path that exists is never split."""
  if isinstance(setting, str) and "," in setting and not os.path.exists(setting):
    setting = [name.strip() for name in setting.split(",") if name.strip()]
  if setting in ([], ()):
    raise Error("data.path or data.eval_path is an empty list. Name a corpus, or unset it.")
  return list(setting) if isinstance(setting, list | tuple) else [setting]


def _check_weights(weights: Sequence[Any] | None, paths: Sequence[Any]) -> None:
  if weights is not None and (
    len(weights) != len(paths)
    or not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights)
  ):
    raise Error(
      f"data.weights is {tuple(weights)}, but data.path names {len(paths)} "
      f"{'corpus' if len(paths) == 1 else 'corpora'}. Give a number above 0 for each, or unset it."
    )


def _whole(corpus: Corpus) -> Documents:
  return Documents(corpus, corpus.all_documents)


def _split(corpus: Corpus, fraction: float) -> tuple[Documents, Documents]:
  train, held_out = corpus.split(fraction)
  if not len(train):
    raise Error(
      f"{corpus.name} has too few documents: {corpus.num_documents}, which leaves none to train on "
      f"after {len(held_out)} are held out. Split the text into documents, with a blank line "
      "between them, or set data.eval_path."
    )
  return Documents(corpus, train), Documents(corpus, held_out, is_held_out=True)


def _without(part: Documents, scored: Sequence[Documents], drop_overlap: bool) -> Documents:
  corpus = part.corpus

  def search() -> Iterator[Int[np.ndarray, "N"]]:
    texts = [other.corpus.texts(other.numbers[:]) for other in scored]
    return (numbers[overlap.among(corpus.texts(numbers), texts)] for numbers in part.runs())

  inputs = [part.numbers, [(other.corpus.fingerprint, other.numbers) for other in scored]]
  copies = corpus.index.array("copies", inputs, search)
  if not len(copies):
    return part
  first = repr(corpus.titles[copies[0]] or corpus.ids[copies[0]])
  if not leaks.drops(len(copies), len(part), drop_overlap, f"documents of {corpus.name}", first):
    return part
  kept = (numbers[~np.isin(numbers, copies)] for numbers in part.runs())
  numbers = corpus.index.array("kept", [part.numbers, copies], lambda: kept)
  return dataclasses.replace(part, numbers=numbers)


def _scored(held_out: Sequence[Documents], train: Sequence[Corpus]) -> list[Documents]:
  """Without an evaluation corpus that is a training corpus itself."""
  trained, parts = {corpus.fingerprint for corpus in train}, []
  for part in held_out:
    if not part.is_held_out and part.corpus.fingerprint in trained:
      leaks.announce_training_scores(f"data.eval_path ({part.corpus.name})")
    else:
      parts.append(part)
  return parts


def _shares(weights: Sequence[float] | None, corpora: Sequence[Corpus]) -> tuple[float, ...]:
  weights = weights or [len(corpus.tokens) for corpus in corpora]
  return tuple(weight / sum(weights) for weight in weights)


def _samplers(parts: Sequence[Documents], recipe: SamplerConfig, seed: int) -> list[Sampler]:
  return [Sampler(part, recipe, seed + n * _SEEDS_APART, n) for n, part in enumerate(parts)]


def _stream(samplers: Sequence[Sampler], shares: Sequence[float]) -> RowSource:
  return samplers[0] if len(samplers) == 1 else Mixture(samplers, shares)


def _fingerprint(parts: Sequence[Documents]) -> str:
  each = [part.corpus.fingerprint for part in parts]
  return each[0] if len(each) == 1 else hashlib.sha256(" ".join(each).encode()).hexdigest()


class Corpora:
  """A run's text. `train` and `weights` have an entry for each corpus, and the weights sum to 1.

  So have `held_out` and `held_out_weights`, for the same corpora or those of `data.eval_path`.
  """

  def __init__(self, config: Config, tokenizer: Tokenizer | None) -> None:
    data, paths = config.data, _paths(config.data.path)
    _check_weights(data.weights, paths)
    if data.path is None:
      from plmx.data_pipelines import sample  # A prepared corpus needs none of the readers.

      sample.announce(
        "Python's docstrings and some model-written Chinese.",
        "It shows that plmx runs, but is far too small to train a useful model.",
        "For your own text, add --config.data.path=FILES",
      )
    if_raw = config.model.vocab_size, data.tokenizer_kind, data.encoding
    if tokenizer is None and len(paths) > 1:
      tokenizer = shared_tokenizer(paths, *if_raw)
    corpora = [open_corpus(path, tokenizer, *if_raw) for path in paths]
    self.tokenizer = corpora[0].tokenizer
    self.weights = self.held_out_weights = _shares(data.weights, corpora)
    if data.eval_path is None:
      self.train, self.held_out = zip(
        *(_split(c, data.eval_fraction) for c in corpora), strict=True
      )
    else:
      others = [open_corpus(path, self.tokenizer, *if_raw) for path in _paths(data.eval_path)]
      self.train, self.held_out = tuple(map(_whole, corpora)), tuple(map(_whole, others))
      if len(others) != len(corpora):
        self.held_out_weights = _shares(None, others)
    scored = _scored(self.held_out, corpora)
    self.train = tuple(_without(part, scored, data.drop_overlap) for part in self.train)
    if len(corpora) > 1:
      parts = (f"{w:.1%} {corpus.name}" for w, corpus in zip(self.weights, corpora, strict=True))
      log.info(f"Mixing rows: {', '.join(parts)}.")

  def samplers(
    self, recipe: SamplerConfig, seed: int, check_pairs: bool = False, eval_rate: float = 0.0
  ) -> tuple[RowSource, RowSource]:
    """For training, and for evaluation, with the mask rate `eval_rate` if that is given."""
    train, held_out = (
      _samplers(self.train, recipe, seed),
      _samplers(self.held_out, recipe.at_rate(eval_rate or recipe.mask_rate), EVAL_SEED),
    )
    recipe.pairs.check_corpora([sampler.pairs for sampler in train])
    if check_pairs:  # Held-out documents are a sample of the others, and can be very few.
      given = [sampler.pairs for sampler in held_out if not sampler.pairs.documents.is_held_out]
      check_balance([sampler.pairs for sampler in train], given)
    return _stream(train, self.weights), _stream(held_out, self.held_out_weights)

  def names_of(self, corpus: int, documents: Sequence[int]) -> list[str]:
    """The titles, or else the ids, of documents of one training corpus."""
    store = self.train[corpus].corpus
    return [store.titles[n] or store.ids[n] for n in documents]

  def fingerprints(self) -> Mapping[str, str]:
    return {"data.path": _fingerprint(self.train), "data.eval_path": _fingerprint(self.held_out)}
