"""Refuses pairs whose labels a model could guess without reading them."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from plmx.data.pairs import PairScheme
from plmx.data.random import RowRandom, shuffled
from plmx.errors import Error

_SAMPLED_ROWS, _ROWS_AT_ONCE = 4096, 256
_MOST_OF_A_CLASS, _LEAST_OF_A_CLASS = 0.8, 0.01
_WAYS_OUT = (
  "B can follow A only where a row holds two sentences of one document, and can be linked only "
  "where A's document has links. Put a blank line only between documents, raise data.seq_len if "
  "sentences fill a row, or set data.pairs=none. data.check_pairs=False trains on them as they are."
)


def label_shares(scheme: PairScheme) -> Float[np.ndarray, "C"]:
  """In a sample of rows, which is the same whatever the run's seed."""
  counts = np.zeros(len(scheme.label_names))
  for counters in np.arange(_SAMPLED_ROWS).reshape(-1, _ROWS_AT_ONCE):
    chunks = scheme.chunks[shuffled(0, counters, len(scheme.chunks))]
    labels = scheme.draw(chunks, RowRandom.of(0, counters)).labels
    counts += np.bincount(labels, minlength=len(counts))
  return counts / _SAMPLED_ROWS


def check_balance(train: Sequence[PairScheme], scored: Sequence[PairScheme]) -> None:
  """No class may fill a corpus, and each must be learned from at least one training corpus."""
  names, schemes = train[0].label_names, (*train, *scored)
  if len(names) < 2:
    return
  shares = np.stack([label_shares(scheme) for scheme in schemes])
  for scheme, own in zip(schemes, shares, strict=True):
    if own.max() > _MOST_OF_A_CLASS:
      raise Error(
        f"{own.max():.0%} of the pairs of {scheme.documents.corpus.name} are "
        f"`{names[own.argmax()]}`, so their label can be guessed. {_WAYS_OUT}"
      )
  best = shares[: len(train)].max(0)
  if best.min() < _LEAST_OF_A_CLASS:
    corpora = ", ".join(scheme.documents.corpus.name for scheme in train)
    raise Error(
      f"Only {best.min():.1%} of the pairs of {corpora} are `{names[best.argmin()]}`, which is too "
      f"few to learn from. {_WAYS_OUT}"
    )
