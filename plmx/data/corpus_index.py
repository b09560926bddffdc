"""Keeps what a start would otherwise work out from a whole corpus. See docs/data.md."""

import collections
import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np

from plmx import files, log
from plmx.data.column import BLOCK_BYTES, Column, ColumnFile, ColumnWriter, LazyColumn, identify
from plmx.errors import Error

FOLDER = "index_v1"  # Raise the version when the same name and inputs would give other arrays.
LARGE_BYTES = 1 << 26  # A smaller corpus is read whole at every start, and gets no such folder.

Parts = Iterable[Mapping[str, np.ndarray]]  # Each continues the arrays that it names.
_Found = TypeVar("_Found")


def is_large(columns: Mapping[str, Mapping[str, Any]]) -> bool:
  """From a manifest's description of them."""
  sizes = (about["length"] * np.dtype(about["dtype"]).itemsize for about in columns.values())
  return sum(sizes) > LARGE_BYTES


def _checksums_name(sha256: str) -> str:
  return f"{sha256[:24]}.crc32c"


def store_checksums(folder: Path, column: ColumnWriter) -> None:
  name = _checksums_name(column.digest.sha256.hexdigest())
  (files.make_folder(folder) / name).write_bytes(column.digest.checksums())


def _with_checksums(file: ColumnFile, folder: Path) -> LazyColumn | None:
  path = folder / _checksums_name(file.sha256)
  is_whole = os.path.isfile(path) and path.stat().st_size == 4 * (file.nbytes // BLOCK_BYTES + 2)
  return LazyColumn(file, path) if is_whole else None


def _write_arrays(stem: str, parts: Parts, folder: Path) -> None:
  writers: dict[str, ColumnWriter] = {}
  for part in parts:
    for name, values in part.items():
      if name not in writers:
        writers[name] = ColumnWriter(folder / f"{stem}.{name}.npy", values.dtype)
      writers[name].append(values)
  files.write_json(folder / f"{stem}.json", {name: w.finish() for name, w in writers.items()})
  for writer in writers.values():
    store_checksums(folder, writer)


def _open_arrays(stem: str, folder: Path) -> dict[str, Any] | None:
  """None if any part is missing or visibly damaged."""
  record = folder / f"{stem}.json"
  way_out = f"Remove {record}, and it will be made again."
  with contextlib.suppress(Error, TypeError, ValueError):
    stored = {
      name: ColumnFile(folder / f"{stem}.{name}.npy", **about, way_out=way_out)
      for name, about in files.read_object(record).items()
    }
    columns = {name: _with_checksums(file, folder) for name, file in stored.items()}
    if columns and all(column is not None for column in columns.values()):
      return columns
  return None


class CorpusIndex:
  """Everything in it is named by a hash of what it was made from, so nothing is ever stale."""

  def __init__(self, corpus: Path, fingerprint: str, is_large: bool) -> None:
    self._corpus, self._fingerprint, self._is_large = corpus, fingerprint, is_large

  def _folders(self) -> Iterator[tuple[Path, bool]]:
    """Where to look, and whether to write there."""
    beside = self._corpus / FOLDER
    # A bucket's copy in the cache is kept equal to the bucket, and so would lose new files.
    is_cached = self._corpus.resolve().is_relative_to(files.cache_folder("").resolve())
    is_writable = os.access(beside if beside.exists() else self._corpus, os.W_OK)
    yield beside, self._is_large and is_writable and not is_cached
    yield files.cache_folder(FOLDER), True

  def _get(
    self, stem: str, find: Callable[[Path], _Found | None], write: Callable[[Path], None]
  ) -> _Found:
    """Writes only what is nowhere yet. Of the processes that share a disk, just one does."""
    folders = dict(self._folders())
    for folder in folders:
      if (found := find(folder)) is not None:
        return found
    folder = files.make_folder(next(folder for folder in folders if folders[folder]))
    with files.writing(folder), filelock.FileLock(folder / f".{stem}.lock"):
      if find(folder) is None:
        log.info(f"Indexing {self._corpus}, once: {folder / stem}.")
        with tempfile.TemporaryDirectory(".partial", ".", folder) as draft:
          write(Path(draft))
          for path in sorted(Path(draft).iterdir(), key=lambda path: path.suffix == ".json"):
            if path.suffix != ".crc32c" or not _is_copy(path, folder / path.name):
              path.replace(folder / path.name)
    if (found := find(folder)) is None:
      raise Error(f"What was just written to {folder} cannot be read back. Check that disk.")
    return found

  def column(self, file: ColumnFile) -> Column:
    """One of the corpus's own. If nobody has its blocks' checksums yet, it is read whole."""
    if not self._is_large:
      file.verify()
      return Column(file.map()[1], file.sha256)

    def write(folder: Path) -> None:
      (folder / _checksums_name(file.sha256)).write_bytes(file.verify().checksums())

    return self._get(file.path.stem, lambda folder: _with_checksums(file, folder), write)

  def arrays(
    self, name: str, inputs: Sequence[Any], build: Callable[[], Parts], is_slow: bool = False
  ) -> dict[str, Any]:
    """What `build` yields, as a `Column` for each name.

    It may depend only on the corpus and on `inputs`, which are arrays and JSON values. What
    `is_slow` is stored even for a small corpus.
    """
    if not (self._is_large or is_slow):
      parts = collections.defaultdict(list)
      for part in build():
        for key, values in part.items():
          parts[key].append(values)
      return {key: Column(np.concatenate(values)) for key, values in parts.items()}
    identity = json.dumps([self._fingerprint, *inputs], default=identify)
    stem = f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    return self._get(
      stem, lambda folder: _open_arrays(stem, folder), lambda to: _write_arrays(stem, build(), to)
    )

  def array(
    self, name: str, inputs: Sequence[Any], build: Callable[[], Iterable[np.ndarray]]
  ) -> Any:
    """As `arrays`, for just one."""
    return self.arrays(name, inputs, lambda: ({"all": part} for part in build()))["all"]


def _is_copy(path: Path, other: Path) -> bool:
  """Equal arrays share their checksums, which another host may have mapped over a network."""
  return other.exists() and path.read_bytes() == other.read_bytes()
