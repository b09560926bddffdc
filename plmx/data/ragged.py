"""Lists of lists, held as one flat array and each list's length."""

import numpy as np
from jaxtyping import Bool, Int

Lengths = Int[np.ndarray, "N"]


def starts_of(lengths: Lengths) -> Int[np.ndarray, "N"]:
  return np.cumsum(lengths) - lengths


def owners(lengths: Lengths) -> Int[np.ndarray, "total"]:
  """The list that each item belongs to."""
  return np.repeat(np.arange(len(lengths)), lengths)


def ranges(starts: Int[np.ndarray, "N"], lengths: Lengths) -> Int[np.ndarray, "total"]:
  """The ranges of these lengths from these starts, end to end."""
  return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def sums(values: Int[np.ndarray, "total"] | Bool[np.ndarray, "total"], lengths: Lengths) -> Lengths:
  """Each list's sum, which is 0 for an empty one."""
  running = np.concatenate([[0], np.cumsum(values)])
  return np.diff(running[np.cumsum(lengths)], prepend=0)


def items_between(
  starts: Int[np.ndarray, "N"], stops: Int[np.ndarray, "N"]
) -> tuple[Int[np.ndarray, "total"], Int[np.ndarray, "total"]]:
  """Every index in these ranges, end to end, after the number of the range that holds each."""
  return owners(stops - starts), ranges(starts, stops - starts)
