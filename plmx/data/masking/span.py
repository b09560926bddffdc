"""XLNet's spans: up to 5 tokens from the start of a word, each with context of its own."""

import numpy as np
from jaxtyping import Bool

from plmx.data.masking import Candidates, choose_units
from plmx.data.random import RowRandom

_ODDS = 1 / np.arange(1, 6)  # Of each length.


def choose(candidates: Candidates, random: RowRandom) -> Bool[np.ndarray, "B L"]:
  """Walks along each row, and fills what is left of its budget with single tokens."""
  allowed, budget = candidates.allowed, candidates.budget
  rows, columns, most = np.arange(len(allowed)), np.arange(allowed.shape[1]), int(budget.max())
  ends = np.where(allowed, columns + 1, 0).max(1)
  context_per_token = np.maximum(np.rint(ends / np.maximum(budget, 1)), 1).astype(np.int64)  # K.
  starts = np.where(candidates.word_starts, columns, len(columns))
  next_start = np.minimum.accumulate(starts[:, ::-1], axis=1)[:, ::-1]
  lengths = 1 + np.searchsorted(np.cumsum(_ODDS)[:-1] / _ODDS.sum(), random.uniform("span", most))
  shares_before = random.uniform("context before", most)

  chosen, cursor, left = np.zeros_like(allowed), np.zeros_like(budget), budget
  is_walking = budget > 0
  for length, share in zip(lengths.T, shares_before.T, strict=True):
    length = np.minimum(length, left)
    context = length * context_per_token
    before = (share * context).astype(np.int64)
    start = next_start[rows, np.minimum(cursor + before, len(columns) - 1)]
    is_walking &= (left > 0) & (start + length < ends)
    if not is_walking.any():
      break
    chosen |= (
      is_walking[:, None] & (columns >= start[:, None]) & (columns < (start + length)[:, None])
    )
    cursor, left = start + length + context - before, left - length

  chosen &= allowed
  rest = candidates._replace(allowed=allowed & ~chosen, budget=budget - chosen.sum(1))
  return chosen | choose_units(rest, rest.allowed, random)
