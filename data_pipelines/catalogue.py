"""Decides, over all shards, which records become documents and which document each id means."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64

Hashes = UInt64[np.ndarray, "N"]
_MOST_REDIRECTS = 5  # In a chain. A loop then leads nowhere.


class Table(NamedTuple):
  """A mapping as two arrays. The keys are sorted."""

  keys: Hashes
  values: np.ndarray

  @classmethod
  def of(cls, keys: Hashes, values: np.ndarray) -> "Table":
    order = np.argsort(keys, kind="stable")
    return cls(keys[order], values[order])

  def get(self, keys: Hashes, default: np.ndarray | int) -> np.ndarray:
    if not len(self.keys):
      return np.broadcast_to(default, keys.shape).astype(self.values.dtype)
    places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
    return np.where(self.keys[places] == keys, self.values[places], default)


def latest_versions(
  series_hashes: Hashes, has_text: Bool[np.ndarray, "N"]
) -> tuple[Bool[np.ndarray, "N"], dict[str, int]]:
  """The rows that no later row replaces, and counts of the documents that were."""
  is_latest = np.ones(len(series_hashes), bool)
  rows = np.flatnonzero(series_hashes)
  rows = rows[np.argsort(series_hashes[rows], kind="stable")]
  is_followed = series_hashes[rows[:-1]] == series_hashes[rows[1:]]
  earlier, later = rows[:-1][is_followed], rows[1:][is_followed]
  is_latest[earlier] = False
  return is_latest, {
    "replaced_by_later_versions": int((has_text[earlier] & has_text[later]).sum()),
    "deleted_by_later_records": int((has_text[earlier] & ~has_text[later]).sum()),
  }


def number_documents(
  text_hashes: Hashes, is_text: Bool[np.ndarray, "N"]
) -> tuple[Bool[np.ndarray, "N"], Int[np.ndarray, "N"]]:
  """The rows that are kept, and each row's document: a duplicate's is the first with its text."""
  order = np.argsort(text_hashes, kind="stable").astype(np.int32)
  order = order[is_text[order]]
  ordered = text_hashes[order]
  is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(order)]
  del ordered  # Tens of millions of rows pass through here.
  is_kept, numbers = np.zeros(len(is_text), bool), np.full(len(is_text), -1, np.int32)
  is_kept[order[is_first]] = True
  first_numbers = np.cumsum(is_kept, dtype=np.int32)[order[is_first]] - 1
  numbers[order] = first_numbers[np.cumsum(is_first, dtype=np.int32) - 1]
  return is_kept, numbers


def ambiguous_id(documents: Table) -> int | None:
  """The hash of an id that two different documents have."""
  keys, numbers = documents
  clashes = keys[1:][(keys[1:] == keys[:-1]) & (numbers[1:] != numbers[:-1])]
  return int(clashes[0]) if len(clashes) else None


def follow(redirects: Table) -> Table:
  """The same redirects, each leading to the end of its chain."""
  targets = redirects.values
  for _ in range(_MOST_REDIRECTS - 1):
    targets = redirects.get(targets, targets)
  return Table(redirects.keys, targets)
