"""BERT's first scheme: every token is chosen on its own."""

import numpy as np
from jaxtyping import Bool

from plmx.data.masking import Candidates, choose_units
from plmx.data.random import RowRandom


def choose(candidates: Candidates, random: RowRandom) -> Bool[np.ndarray, "B L"]:
  return choose_units(candidates, candidates.allowed, random)
