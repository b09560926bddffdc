"""A long array in a .npy file, which is mapped into memory and checked as it is read."""

import array
import hashlib
import io
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import google_crc32c
import numpy as np
from jaxtyping import Int, UInt8, UInt32
from numpy.typing import ArrayLike, DTypeLike

from plmx.errors import Error

BLOCK_BYTES = 1 << 14  # Small, since a training row reads a few numbers from each of many places.
_BLOCKS_OF_A_PASS = 16  # Reading more than these in order, it pays to read ahead.
AT_ONCE = 1 << 20  # Items in one step of a pass over a column.


def batches(count: int) -> Iterator[Int[np.ndarray, "M"]]:
  """The numbers below `count`, in runs that fit in memory. There is always at least one run."""
  for first in range(0, max(count, 1), AT_ONCE):
    yield np.arange(first, min(first + AT_ONCE, count))


def _npy_header(dtype: np.dtype, length: int) -> bytes:
  """NumPy leaves room in it for any length, so it can be filled in last."""
  header = io.BytesIO()
  fields = {"descr": dtype.str, "fortran_order": False, "shape": (length,)}
  np.lib.format.write_array_header_1_0(header, fields)
  return header.getvalue()


class Digest:
  """The SHA-256 of a run of bytes, and the CRC-32C of each of its blocks."""

  def __init__(self) -> None:
    self.sha256, self._crcs, self._filled = hashlib.sha256(), array.array("I", [0]), 0

  def update(self, content: UInt8[np.ndarray, "bytes"]) -> None:
    self.sha256.update(content.data)
    while len(content):
      part, content = content[: BLOCK_BYTES - self._filled], content[BLOCK_BYTES - self._filled :]
      self._crcs[-1] = google_crc32c.extend(self._crcs[-1], part)
      self._filled = (self._filled + len(part)) % BLOCK_BYTES
      if not self._filled:
        self._crcs.append(0)

  def checksums(self) -> bytes:
    """Each block's, and last their own, which tells damage to them from damage to a block."""
    crcs = np.array(self._crcs, "<u4").tobytes()
    return crcs + google_crc32c.value(crcs).to_bytes(4, "little")


class ColumnWriter:
  """A .npy file that grows."""

  def __init__(self, path: Path, dtype: DTypeLike) -> None:
    self.path, self.dtype, self.length, self.digest = path, np.dtype(dtype), 0, Digest()
    path.write_bytes(_npy_header(self.dtype, 0))

  def append(self, values: ArrayLike) -> None:
    values = np.ascontiguousarray(values, self.dtype)
    with open(self.path, "ab") as file:
      file.write(values.data)
    self.digest.update(values.view(np.uint8))
    self.length += len(values)

  def finish(self) -> dict[str, Any]:
    """Returns what a `ColumnFile` must be told about it."""
    with open(self.path, "r+b") as file:
      file.write(_npy_header(self.dtype, self.length))
    sha256 = self.digest.sha256.hexdigest()
    return {"dtype": self.dtype.name, "length": self.length, "sha256": sha256}


class ColumnFile(NamedTuple):
  """A file, and what it should hold."""

  path: Path
  dtype: str
  length: int
  sha256: str
  way_out: str

  @property
  def nbytes(self) -> int:
    return self.length * np.dtype(self.dtype).itemsize

  def damaged(self, cause: object) -> Error:
    return Error(f"{self.path} is missing or damaged ({cause}). {self.way_out}")

  def map(self, advice: int = mmap.MADV_NORMAL) -> tuple[mmap.mmap, np.ndarray]:
    """Checks only the header and the size."""
    header = _npy_header(np.dtype(self.dtype), self.length)
    try:
      with open(self.path, "rb") as file:
        if file.read(len(header)) != header:
          raise self.damaged("its header has changed")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
      raise self.damaged(error.strerror) from None
    if len(mapping) != (size := len(header) + self.nbytes):
      raise self.damaged(f"it has {len(mapping):,} bytes, and should have {size:,}")
    mapping.madvise(advice)
    return mapping, np.frombuffer(mapping, self.dtype, self.length, len(header))

  def verify(self) -> Digest:
    """Reads all of it."""
    digest, content = Digest(), self.map(mmap.MADV_SEQUENTIAL)[1].view(np.uint8)
    for start in range(0, len(content), AT_ONCE):
      digest.update(content[start : start + AT_ONCE])
    if digest.sha256.hexdigest() != self.sha256:
      raise self.damaged("it does not match its checksum")
    return digest


class Column(np.lib.mixins.NDArrayOperatorsMixin):
  """Stands in for a read-only array, whose values are known to be right.

  It is not a subclass, since NumPy would then read a `LazyColumn` behind its back.
  """

  def __init__(self, values: np.ndarray, sha256: str | None = None) -> None:
    self._values, self._sha256 = values, sha256
    self.dtype, self.shape, self.ndim = values.dtype, values.shape, values.ndim
    self.size, self.nbytes = values.size, values.nbytes

  def __len__(self) -> int:
    return len(self._values)

  def __getitem__(self, which: Any) -> Any:
    return self._values[which]

  def searchsorted(
    self, values: ArrayLike, side: Literal["left", "right"] = "left", sorter: None = None
  ) -> Any:
    """`np.searchsorted` calls this."""
    return self._values.searchsorted(values, side)

  # Whatever else is asked of an array is asked of all of it.

  def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
    return np.array(self[:], dtype, copy=copy)

  def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if any(isinstance(target, Column) for target in options.get("out", ())):
      return NotImplemented
    arrays = (value[:] if isinstance(value, Column) else value for value in inputs)
    return getattr(ufunc, method)(*arrays, **options)

  def __iter__(self) -> Iterator[Any]:
    return iter(self[:])

  def __getattr__(self, name: str) -> Any:
    if name.startswith("_") or not hasattr(np.ndarray, name):
      raise AttributeError(name)
    return getattr(self[:], name)


def identify(values: np.ndarray | Column) -> str:
  """A hash of the content. A stored column knows its own."""
  if isinstance(values, Column) and values._sha256:
    return values._sha256
  return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()


class LazyColumn(Column):
  """Checks each block against its checksum when indexing or a search first depends on it."""

  def __init__(self, file: ColumnFile, checksums: Path) -> None:
    super().__init__(file.map()[1], file.sha256)
    # The system reads megabytes around a page of the first mapping, and only the page of this one.
    self._mapping, self._scattered = file.map(mmap.MADV_RANDOM)
    self._file, self._checksums = file, checksums
    self._crcs: UInt32[np.ndarray, "blocks"] = np.asarray(np.memmap(checksums, "<u4", "r"))
    self._per_block = BLOCK_BYTES // self.dtype.itemsize
    self._is_checked = np.zeros(len(self) // self._per_block + 1, bool)

  def _view(self, span: int, keys: np.ndarray) -> np.ndarray:
    """The mapping for a read of these keys, which lie within `span` items."""
    keys = keys.ravel()
    is_a_pass = _BLOCKS_OF_A_PASS < span // self._per_block <= len(keys)
    return self._values if is_a_pass and (keys[:-1] <= keys[1:]).all() else self._scattered

  def _check(self, blocks: Int[np.ndarray, "N"], view: np.ndarray) -> None:
    blocks = blocks[~self._is_checked[blocks]]
    if not len(blocks):
      return
    waiting = np.unique(blocks[np.diff(blocks, prepend=-1) != 0]).tolist()
    if view is self._scattered:  # A disk answers many requests at once in little more time.
      for block in waiting:
        self._mapping.madvise(mmap.MADV_WILLNEED, *_pages_of(block))
    content = view.view(np.uint8)
    for block in waiting:
      start = block * BLOCK_BYTES
      if google_crc32c.value(content[start : start + BLOCK_BYTES]) != self._crcs[block]:
        raise self._mismatch(start)
    self._is_checked[waiting] = True

  def _mismatch(self, start: int) -> Error:
    if google_crc32c.value(self._crcs[:-1].tobytes()) != self._crcs[-1]:
      return Error(f"{self._checksums} is damaged. Remove it, and it will be made again.")
    return self._file.damaged(f"its block at byte {start:,} does not match its checksum")

  def __getitem__(self, which: Any) -> Any:
    if isinstance(which, slice | int | np.integer):
      taken = range(len(self))[which]
      ends = [taken] if isinstance(taken, int) else [*taken[:1], *taken[-1:]]
      first, last = min(ends, default=0), max(ends, default=-1)
      blocks = range(first // self._per_block, last // self._per_block + 1)
      view = self._values if len(blocks) > _BLOCKS_OF_A_PASS else self._scattered
      if len(blocks) != 1 or not self._is_checked[blocks.start]:  # Quick, for loops over titles.
        self._check(np.arange(blocks.start, blocks.stop), view)
      return view[which]
    if isinstance(which, tuple) or (places := np.asarray(which)).dtype.kind not in "iu":
      return self[:][which]
    if not places.size:
      return self._values[places]
    places = places.astype(np.int64, copy=False)
    first, last = int(places.min()), int(places.max())
    if first < -len(self) or last >= len(self):
      raise IndexError(f"{self._file.path} has only {len(self):,} entries.")
    if first < 0:
      places = np.where(places < 0, places + len(self), places)
    view = self._view(last - first, places)
    self._check(places.ravel() // self._per_block, view)
    return view[places]

  def searchsorted(
    self, values: ArrayLike, side: Literal["left", "right"] = "left", sorter: None = None
  ) -> Any:
    """The search passes through unchecked blocks, but an answer's two neighbours prove it."""
    values = np.asarray(values)
    if not values.size or not len(self):
      return np.zeros(values.shape, np.intp)
    first, last = self._scattered.searchsorted([values.min(), values.max()]).tolist()
    found = self._view(last - first, values).searchsorted(values, side)
    before, after = self[np.stack([np.maximum(found - 1, 0), np.minimum(found, len(self) - 1)])]
    precedes = np.less if side == "left" else np.less_equal
    is_late = (found > 0) & ~precedes(before, values)
    is_early = (found < len(self)) & precedes(after, values)
    return self[:].searchsorted(values, side) if (is_late | is_early).any() else found


def _pages_of(block: int) -> tuple[int, int]:
  """The start and size of the pages that hold a block, which lies a header's length further on."""
  return block * BLOCK_BYTES // mmap.PAGESIZE * mmap.PAGESIZE, BLOCK_BYTES + mmap.PAGESIZE
