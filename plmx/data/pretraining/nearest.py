"""The nearest rows by cosine, in a sparse matrix whose rows are positive and of unit length.

Both searches give k numbers for a row, nearest first, with -1 where too few others share a column.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from plmx.data import ragged

_CELLS_AT_ONCE = 4_000_000
_LISTED = 500  # The rows that a column leads to: those in which it weighs most.
_LOOKED_AT = 4000  # The listed rows that one row's columns may lead to, in all.
_COMPARED = 16  # Rows whose true cosine is computed, for each neighbour that is wanted.
_LEVELS = 1 << 15  # Whole weights add up alike on every machine, and so choose the same rows.

Numbers = Int[np.ndarray, "P"]
Neighbours = Int[np.ndarray, "R k"]


def _best(
  rows: Numbers, others: Numbers, cosines: Float[np.ndarray, "P"], count: int, k: int
) -> Neighbours:
  """For each of `count` rows, from distinct pairs. A tie goes to the lower number."""
  order = np.lexsort((others, -cosines, rows))
  rows, others = rows[order], others[order]
  ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
  found = np.full((count, k), -1, np.int32)
  found[rows[ranks < k], ranks[ranks < k]] = others[ranks < k]
  return found


def _rounded(cosines: np.ndarray) -> np.ndarray:
  """So that equal cosines tie whatever the order of their sums."""
  return cosines.round(12)


def _runs(sizes: Int[np.ndarray, "N"]) -> Iterator[slice]:
  """Of consecutive items, whose sizes together fit in memory."""
  cuts = np.flatnonzero(np.diff(ragged.starts_of(sizes) // _CELLS_AT_ONCE)) + 1
  return itertools.starmap(slice, itertools.pairwise([0, *cuts, len(sizes)]))


def exact(matrix: Any, k: int, wanted: Int[np.ndarray, "R"]) -> Neighbours:
  """Compares each of the `wanted` rows with all."""
  transposed, size, found = matrix.T.tocsr(), matrix.shape[0], []
  k = min(k, size)
  for run in _runs(np.full(len(wanted), size)):
    cosines = _rounded((matrix[wanted[run]] @ transposed).toarray())
    cosines[np.arange(len(cosines)), wanted[run]] = 0
    least = np.partition(cosines, -k, axis=1)[:, -k, None]
    rows, others = np.nonzero((cosines >= least) & (cosines > 0))
    found.append(_best(rows, others, cosines[rows, others], len(cosines), k))
  return np.concatenate(found)


def _whole(matrix: Any) -> Any:
  levels = (matrix.data * _LEVELS).astype(np.int32) + 1
  return scipy.sparse.csr_array((levels, matrix.indices, matrix.indptr), matrix.shape)


def _ranks(levels: Numbers, numbers: Numbers) -> Numbers:
  """Keys that sort the highest level first, and within a level the lowest number."""
  return numbers - (levels.astype(np.int64) << 32)


def _lists(matrix: Any) -> Any:
  """The transpose, with only the heaviest entries of a long column."""
  lists = _whole(matrix).T.tocsr()
  for column in np.flatnonzero(np.diff(lists.indptr) > _LISTED):
    part = slice(*lists.indptr[column : column + 2])
    keys = _ranks(lists.data[part], lists.indices[part])
    lists.data[part] *= keys < np.partition(keys, _LISTED)[_LISTED]
  lists.eliminate_zeros()
  return lists


def _candidates(queries: Any, lists: Any, lengths: Numbers, count: int) -> tuple[Numbers, Numbers]:
  """Pairs of a query and a row: the `count` rows that score highest in its heaviest columns."""
  queries = _whole(queries).copy()
  sizes = np.diff(queries.indptr)
  owners = ragged.owners(sizes)
  order = np.argsort(owners * 2 * _LEVELS - queries.data, kind="stable")
  spent = np.concatenate([[0], np.cumsum(lengths[queries.indices[order]])])
  queries.data[order[spent[1:] - spent[queries.indptr[owners]] > _LOOKED_AT]] = 0
  queries.eliminate_zeros()

  scores = queries @ lists
  sizes = np.diff(scores.indptr)
  keys = np.zeros((len(sizes), max(sizes.max(), count + 1)), np.int64)
  keys[np.arange(keys.shape[1]) < sizes[:, None]] = _ranks(scores.data, scores.indices)
  keys.partition(count, axis=1)
  rows, places = np.nonzero(keys[:, :count])
  return rows, keys[rows, places] & 0xFFFFFFFF


def _compare(matrix: Any, run: slice, rows: Numbers, others: Numbers, k: int) -> Neighbours:
  """The best of these pairs, whose `rows` count from the start of the run."""
  is_other = rows + run.start != others
  rows, others = rows[is_other], others[is_other]
  ours, cosines = matrix[run], np.zeros(len(rows))
  sizes = np.diff(ours.indptr)[rows] + matrix.indptr[others + 1] - matrix.indptr[others]
  for part in _runs(sizes.astype(np.int64)):
    cosines[part] = _rounded(ours[rows[part]].multiply(matrix[others[part]]).sum(1))
  return _best(rows[cosines > 0], others[cosines > 0], cosines[cosines > 0], ours.shape[0], k)


def approximate(matrix: Any, k: int) -> Neighbours:
  """Compares each row with a fixed number of others, so its time is linear in the rows.

  Those are found through the columns that weigh most in both: in text, the telling words.
  """
  lists, found = _lists(matrix), []
  lengths, count = np.diff(lists.indptr), min(_COMPARED * k + 1, _LOOKED_AT)
  for run in _runs(np.diff(matrix.indptr).astype(np.int64) + _LOOKED_AT):
    rows, others = _candidates(matrix[run], lists, lengths, count)
    found.append(_compare(matrix, run, rows, others, k))
  return np.concatenate(found)
