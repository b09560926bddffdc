"""From a file or a pipe to text: in UTF-8, as a byte-order mark says, or in a given encoding."""

import codecs
import contextlib
import functools
import io
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from plmx import files
from plmx.data import bzip2
from plmx.errors import Error

LONGEST_RECORD = 16_000_000  # Characters in one document of a corpus.
_LONGEST_LINE = 4 * LONGEST_RECORD  # JSON's escapes and fields take room too.
_HEAD_SIZE = 1_000_000
_READ_BYTES = 1 << 13  # Damage loses what was unpacked in the same read.
_PACKED = re.compile(rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd")  # gzip, bzip2, xz, zstd.
_SHEET = re.compile(r"(.*\.(?:xls[xmb]?|ods))@(.+)", re.IGNORECASE)
_NOT_TEXT = (
  "this is not text in UTF-8, or in the encoding that was given. Name the file's own, such as "
  "cp949, gb18030 or cp1252, with --encoding or data.encoding"
)
_OTHER_FILES = {
  rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as text",
  rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it, and give the folder",
  rb"7z\xbc\xaf": "a 7z archive. Unpack it",
  rb"%PDF-": "a PDF. Extract its text",
  rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class DamagedFile(Error):
  """The rest of a file cannot be read."""


class _Undecodable(Exception):
  """Becomes a `DamagedFile` where the line is known."""


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
  try:
    yield
  except Exception as error:  # Each compression has errors of its own.
    raise _Undecodable(str(error)) from None


def file_and_sheet(path: files.PathLike) -> tuple[str, str | None]:
  """`book.xlsx@dev` names one sheet of a workbook."""
  name = os.path.expanduser(path)
  found = _SHEET.fullmatch(name)
  return (found[1], found[2]) if found and not os.path.exists(name) else (name, None)


def is_pipe(path: files.PathLike) -> bool:
  name = os.fspath(path)
  is_stored = os.path.isdir(name) or (os.path.isfile(name) and name != "/dev/stdin")
  return name == "-" or (os.path.exists(name) and not is_stored)


def fault_in(text: str) -> tuple[int, str] | None:
  """Where text from a `Source` first holds bytes that are no text, and the words for that."""
  try:
    text.encode()
  except UnicodeEncodeError as error:
    return error.start, _NOT_TEXT
  return (text.index("\0"), _NOT_TEXT) if "\0" in text else None


class Source:
  """One input, which can be read more than once. So a pipe is first copied to a temporary file."""

  def __init__(self, path: files.PathLike, encoding: str | None = None) -> None:
    self.path, self.encoding = os.fspath(path), encoding or "utf-8"
    self.file, self.sheet = file_and_sheet(path)
    self._opened: BinaryIO | None = None
    self.map_with: bzip2.Map | None = None  # Workers that a reader of all the text may use.
    try:
      "".encode(self.encoding)
    except LookupError:
      raise Error(f"{encoding} is not an encoding. Give one such as cp949 or gb18030.") from None
    if is_pipe(path):
      self._copy = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
      with files.writing(self._copy.name), self.open() as pipe:
        shutil.copyfileobj(pipe, self._copy)
      self.file = self._copy.name

  def __reduce__(self) -> tuple[Any, ...]:
    """Another process opens the file again."""
    return Source, (self.path, self.encoding)

  @property
  def is_packed(self) -> bool:
    """Whether it is a compressed file that another process could read. A pipe is not."""
    if self.file != self.path or not os.path.isfile(self.file):
      return False
    with contextlib.suppress(DamagedFile):
      return bool(_PACKED.match(self.magic))
    return False

  def open(self) -> io.BufferedReader:
    try:
      # A file with no name is unpacked by its content, since extensions mislead.
      number = os.dup(sys.stdin.fileno()) if self.file == "-" else os.open(self.file, os.O_RDONLY)
      self._opened = file = open(number, "rb")  # noqa: SIM115
    except OSError as error:
      raise DamagedFile(f"{self.path} cannot be read: {error.strerror}. Check the path.") from None
    return file

  @property
  def position(self) -> int:
    """How many of the file's bytes are behind the latest reader."""
    return self._opened.tell() if self._opened and not self._opened.closed else 0

  def _unpacked(self, map_with: bzip2.Map | None) -> Iterator[bytes]:
    from xopen import xopen

    with self.open() as raw:
      with _decoding():
        is_bzip2 = bool(bzip2.STREAM_START.match(raw.peek(16)))
      if is_bzip2 and map_with:  # A worker's failure must not pass for damage to the file.
        yield from bzip2.unpack_in_parcels(raw, map_with)
      with _decoding():
        if is_bzip2:
          yield from bzip2.unpack(raw)
          return
        with xopen(raw, "rb", threads=0) as stream:
          yield from iter(lambda: stream.read1(_READ_BYTES), b"")  # type: ignore[attr-defined]
          if raw.read(1):  # Python's lzma stops quietly at a damaged later stream.
            raise OSError("more follows the compressed data")

  def _decoded(self, map_with: bzip2.Map | None) -> Iterator[str]:
    contents = filter(None, self._unpacked(map_with))
    start = next(contents, b"")
    for magic, words in _OTHER_FILES.items():
      if re.match(magic, start):
        raise DamagedFile(f"{self.path} is {words}.")
    marked = json.detect_encoding(start)  # It knows every byte-order mark.
    encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else self.encoding
    characters = codecs.getincrementaldecoder(encoding)("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    for content in itertools.chain([start], contents, [b""]):
      with _decoding():
        text = decoder.decode(content, final=not content)
      yield text

  def text(self, map_with: bzip2.Map | None = None) -> Iterator[str]:
    """Runs of whole lines, a long one in parts. Bytes that are no text await `fault_in`."""

    def unmarked(run: str) -> str:  # Files that were joined have a mark where each began.
      return run.removeprefix("\ufeff").replace("\n\ufeff", "\n")

    count, pending = 0, ""
    try:
      for text in self._decoded(map_with):
        pending += text
        whole = pending.rfind("\n") + 1
        if end := len(pending) if len(pending) - whole > _HEAD_SIZE else whole:
          count += text.count("\n")
          yield unmarked(pending[:end])
          pending = pending[end:]
    except _Undecodable as error:
      raise DamagedFile(
        f"{self.path} cannot be read past line {count}: it is cut short or damaged ({error}). "
        "Copy or download it again."
      ) from None
    if pending:
      yield unmarked(pending)

  def pieces(self) -> Iterator[str]:
    """Lines with their endings, a long one in parts."""
    for run in self.text():
      yield from io.StringIO(run)

  def lines(self, checked: bool = True) -> Iterator[str]:
    """Without their endings. Unless `checked`, the caller looks for faults in them."""
    number, line = 1, ""
    for piece in self.pieces():
      if checked and (fault := fault_in(piece)):
        raise Error(f"{self.path}, line {number}: {fault[1]}.")
      line += piece
      if len(line) > _LONGEST_LINE:
        raise DamagedFile(
          f"{self.path}, line {number}: it has over {_LONGEST_LINE:,} characters. Put each record "
          "on a line of its own."
        )
      if line.endswith("\n"):
        yield line[:-1]
        number, line = number + 1, ""
    if line:
      yield line

  def head(self) -> tuple[str, bool]:
    """The start of the text, and whether that is all of it. Damage past the start is left."""
    text = io.StringIO()
    try:
      for piece in self.pieces():
        if text.write(piece) and text.tell() > _HEAD_SIZE:
          break
    except DamagedFile:
      if not text.tell():
        raise
    head = text.getvalue()
    if head.count("\0", 0, 4096) > 2:
      raise DamagedFile(f"{self.path}, line 1: {_NOT_TEXT}. If it is binary data, leave it out.")
    return head[:_HEAD_SIZE], len(head) <= _HEAD_SIZE

  @functools.cached_property
  def magic(self) -> bytes:
    """The bytes that tell a binary format."""
    with self.open() as file:
      return file.read(8)


def read_lines(path: files.PathLike, encoding: str | None = None) -> Iterator[str]:
  return Source(path, encoding).lines()
