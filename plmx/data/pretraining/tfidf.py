"""Links each document to those most like it, for a corpus that has no links of its own.

The weight of a word is (1 + ln tf) * (ln((1 + N) / (1 + df)) + 1), and rows have unit length.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Int, UInt64

from plmx.data import ragged
from plmx.data.corpus import Corpus
from plmx.data.pretraining import nearest
from plmx.data.tokenizers import Tokenizer

_BASE = 0x9E3779B97F4A7C15
_TOKENS_AT_ONCE = 2_000_000
MOST_EXACT = 10_000  # Documents. Among more, comparing all is the slower search.
_NOT_A_LETTER = re.compile(r"\W|^Ġ")


def _piece_hashes(tokenizer: Tokenizer) -> tuple[UInt64[np.ndarray, "V"], Int[np.ndarray, "V"]]:
  """A polynomial hash of each piece's letters, and how many they are. Special tokens have none."""
  hashes, sizes = np.zeros(tokenizer.vocab_size, np.uint64), np.zeros(tokenizer.vocab_size, int)
  ids = tokenizer.ordinary_ids
  for index, piece in zip(ids, tokenizer.pieces(ids), strict=True):
    letters = _NOT_A_LETTER.sub("", piece).lower()
    hashes[index] = sum(ord(c) * _BASE**place for place, c in enumerate(letters)) % 2**64
    sizes[index] = len(letters)
  return hashes, sizes


def _word_counts(corpus: Corpus) -> Iterator[tuple[UInt64[np.ndarray, "W"], Any]]:
  """For each run of documents, its words of two or more letters and a matrix of their counts.

  A word's hash does not depend on how it was cut into pieces, so `The` and `the` are one word.
  """
  hashes, sizes = _piece_hashes(corpus.tokenizer)
  bounds = corpus.token_bounds
  cuts = np.searchsorted(bounds, np.arange(0, bounds[-1], _TOKENS_AT_ONCE))
  for first, last in itertools.pairwise(np.unique([*cuts, corpus.num_documents])):
    tokens = corpus.tokens[bounds[first] : bounds[last]]
    starts = np.flatnonzero(corpus.word_starts[bounds[first] : bounds[last]])
    lengths, before = np.diff(starts, append=len(tokens)), ragged.starts_of(sizes[tokens])
    places = (before - np.repeat(before[starts], lengths)).astype(np.uint64)
    words = np.add.reduceat(hashes[tokens] * np.uint64(_BASE) ** places, starts)
    is_word = ragged.sums(sizes[tokens], lengths) >= 2
    rows = np.searchsorted(bounds, bounds[first] + starts[is_word], side="right") - 1 - first
    distinct, columns = np.unique(words[is_word], return_inverse=True)
    shape = last - first, len(distinct)
    cells = rows.astype(np.int32), columns.astype(np.int32)
    yield distinct, scipy.sparse.csr_array((np.ones(len(rows), np.int32), cells), shape)


def weights(corpus: Corpus) -> Any:
  """A sparse matrix, with a row for each document and a column for each word."""
  parts = list(_word_counts(corpus))
  words = np.unique(np.concatenate([distinct for distinct, _ in parts]))
  frequencies = np.zeros(len(words), np.int64)
  for distinct, counts in parts:
    frequencies[np.searchsorted(words, distinct)] += np.bincount(counts.indices)
  idf = np.log((1 + corpus.num_documents) / (1 + frequencies)) + 1

  def weighted(distinct: UInt64[np.ndarray, "W"], counts: Any) -> Any:
    columns = np.searchsorted(words, distinct).astype(np.int32)[counts.indices]
    values = (1 + np.log(counts.data)) * idf[columns]
    rows = ragged.owners(np.diff(counts.indptr))
    values /= np.sqrt(np.bincount(rows, values**2))[rows]
    return scipy.sparse.csr_array((values, columns, counts.indptr), (counts.shape[0], len(words)))

  for number in range(len(parts)):  # In place, so that the counts are let go one by one.
    parts[number] = weighted(*parts[number])
  return scipy.sparse.vstack(parts, format="csr")


def neighbours(
  corpus: Corpus, k: int, exact: bool = False
) -> tuple[Int[np.ndarray, "E"], Int[np.ndarray, "N"]]:
  """Each document's k of highest cosine, nearest first, and how many it has.

  One that shares no word is no neighbour, and a tie goes to the lower number. In a large corpus
  the search misses some, unless it is `exact`.
  """
  matrix, size = weights(corpus), corpus.num_documents
  if exact or size <= MOST_EXACT:
    found = nearest.exact(matrix, k, np.arange(size))
  else:
    found = nearest.approximate(matrix, k)
  return found[found >= 0], (found >= 0).sum(1)
