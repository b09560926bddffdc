"""The tokens of a mention are chosen together, and elsewhere those of a word."""

import numpy as np
from jaxtyping import Bool

from plmx.data.masking import Candidates, choose_units
from plmx.data.random import RowRandom
from plmx.errors import Error

_LOOKED_BACK = 8  # A mention may hold others, which start after it and end before it.


def choose(candidates: Candidates, random: RowRandom) -> Bool[np.ndarray, "B L"]:
  corpus, sources = candidates.corpus, candidates.sources
  if not len(corpus.mention_starts):
    raise Error(
      f"data.masking is entity, but {corpus.name} has no mentions. Add them with `plmx link`, or "
      "set data.masking=whole_word."
    )
  earlier = np.searchsorted(corpus.mention_starts, sources)[..., None] - 1 - np.arange(_LOOKED_BACK)
  stops = corpus.mention_stops[np.maximum(earlier, 0)]
  continues = ((earlier >= 0) & (sources[..., None] < stops)).any(-1)
  continues &= np.roll(sources, 1, axis=1) == sources - 1
  return choose_units(candidates, candidates.word_starts & ~continues, random)
