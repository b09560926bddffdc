"""Keeps what a run scores out of its training data, and says so. See docs/data.md."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int

from plmx import log
from plmx.errors import Error


def drops(count: int, total: int, drop_overlap: bool, rows: str, first: str | None) -> bool:
  """Whether to leave out `count` scored rows. `rows` names all, as in "documents of wiki"."""
  found = f"{count:,} of the {total:,} training {rows} overlap what is scored"
  example = "" if first is None else f" The first is {first}."
  if not drop_overlap:
    log.warn(f"{found}. data.drop_overlap is off, so they flatter the scores.{example}")
    return False
  if count == total:
    raise Error(
      f"{found}, which leaves none to train on. Set data.eval_path to other data, or set "
      "data.drop_overlap=False to score training data."
    )
  log.info(f"{found}, and are left out of training.{example}")
  return True


def rows_to_train_on(
  is_scored: Bool[np.ndarray, "N"],
  drop_overlap: bool,
  rows: str,
  place_of: Callable[[int], str] | None = None,
) -> Int[np.ndarray, "M"]:
  """The numbers of the rows that stay."""
  if is_scored.any():
    first = place_of(int(is_scored.argmax())) if place_of else None
    if drops(int(is_scored.sum()), len(is_scored), drop_overlap, rows, first):
      return np.flatnonzero(~is_scored)
  return np.arange(len(is_scored))


def announce_training_scores(name: str) -> None:
  """For evaluation data that is the training data itself, whose rows therefore stay."""
  log.warn(
    f"{name} is the training data itself, so its scores are of training data, and say nothing "
    "about new data."
  )
