"""Keeps what a run scores out of its training data, and says so. See docs/data.md."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int

from plmx import log
from plmx.errors import Error


def rows_to_train_on(
  is_scored: Bool[np.ndarray, "N"],
  drop_overlap: bool,
  rows: str,
  place_of: Callable[[int], str] | None = None,
) -> Int[np.ndarray, "M"]:
  """The numbers of the rows that stay. `rows` names them all, as in "documents of wiki"."""
  if not is_scored.any():
    return np.arange(len(is_scored))
  found = f"{is_scored.sum():,} of the {len(is_scored):,} training {rows} overlap what is scored"
  first = f" The first is {place_of(int(is_scored.argmax()))}." if place_of else ""
  if not drop_overlap:
    log.warn(f"{found}. data.drop_overlap is off, so they flatter the scores.{first}")
    return np.arange(len(is_scored))
  if is_scored.all():
    raise Error(
      f"{found}, which leaves none to train on. Set data.eval_path to other data, or set "
      "data.drop_overlap=False to score training data."
    )
  log.info(f"{found}, and are left out of training.{first}")
  return np.flatnonzero(~is_scored)


def announce_training_scores(name: str) -> None:
  """For evaluation data that is the training data itself, whose rows therefore stay."""
  log.warn(
    f"{name} is the training data itself, so its scores are of training data, and say nothing "
    "about new data."
  )
