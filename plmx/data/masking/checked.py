"""Calls a masking scheme, which may be the user's own, and checks what it returns."""

import numpy as np
from jaxtyping import Bool

from plmx.data.masking import Candidates, Masking
from plmx.data.random import RowRandom
from plmx.errors import Error


def checked_choice(
  masking: Masking, candidates: Candidates, random: RowRandom, room: int
) -> Bool[np.ndarray, "B L"]:
  chosen, allowed = np.asarray(masking(candidates, random)), candidates.allowed
  if chosen.shape != allowed.shape or chosen.dtype != bool or (chosen & ~allowed).any():
    raise Error(
      f"data.masking must return booleans of shape {allowed.shape} that are true only where "
      f"`allowed` is, but gave {chosen.dtype} of shape {chosen.shape}."
    )
  if chosen.sum(1).max() > room:
    raise Error(
      f"data.masking chose {chosen.sum(1).max()} tokens of a row, but there is room for {room}. "
      "Keep to `budget`, or raise data.max_predictions."
    )
  return chosen
