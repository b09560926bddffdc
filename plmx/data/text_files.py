"""Opens text files as people save them. Compression and encoding are told by content, not name."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from plmx import log
from plmx.data import charsets
from plmx.errors import Error
from plmx.files import PathLike

LONGEST_RECORD = 16_000_000  # Characters in one document of a corpus.
_LONGEST_LINE = 4 * LONGEST_RECORD  # JSON's escapes and fields take room too.
_BLOCK_BYTES = 1 << 20
_UNDECODABLE = "\udcff"
_FAULT = re.compile("[\0\ud800-\udfff]")
_NOT_TEXT = {
  rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as text",
  rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it, and give the folder",
  rb"7z\xbc\xaf": "a 7z archive. Unpack it",
  rb"%PDF-": "a PDF. Extract its text",
  rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_GUESSES = {"gb18030": "GB18030", "cp1252": "Windows-1252"}
_announced: set[str] = set()

codecs.register_error("plmx.mark", lambda error: (_UNDECODABLE, error.end))


class DamagedFile(Error):
  """The rest of a file cannot be read."""


def is_parquet(path: PathLike) -> bool:
  with contextlib.suppress(OSError), open(path, "rb") as file:  # Reading it as text says why not.
    return file.read(5) == b"PAR1\x15"
  return False


def _open_zstd(raw: BinaryIO) -> Any:
  import pyarrow

  return pyarrow.CompressedInputStream(raw, "zstd")


_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
  rb"\x1f\x8b": gzip.open,
  rb"BZh[1-9](1AY|\x17rE)": bz2.open,
  rb"\xfd7zXZ\0": lzma.open,
  rb"\x28\xb5\x2f\xfd": _open_zstd,
}


def _byte_blocks(path: PathLike, on_read: Callable[[int], None] | None) -> Iterator[bytes]:
  """Everything that can be unpacked is yielded before a fault is raised."""
  block = bytearray()
  try:
    with open(path, "rb") as raw:
      head = raw.peek(8)
      opener = next((o for magic, o in _OPENERS.items() if re.match(magic, head)), None)
      stream = opener(raw) if opener else raw
      while part := stream.read1(_BLOCK_BYTES - len(block)):
        block += part
        if len(block) == _BLOCK_BYTES:
          if on_read:
            on_read(raw.tell())
          yield bytes(block)
          block.clear()
      if raw.read(1):  # Python's bz2 and lzma stop quietly at a damaged later stream.
        raise OSError("the compressed data is damaged")
  except (EOFError, lzma.LZMAError, zlib.error, OSError):
    yield bytes(block)
    raise
  yield bytes(block)


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
  try:
    "".encode(encoding)
    return codecs.getincrementaldecoder(encoding)("plmx.mark")
  except LookupError:
    raise Error(f"{encoding} is not an encoding. Give one such as utf-8, big5 or cp1251.") from None


def _refuse_binary(path: PathLike, head: bytes, encoding: str | None) -> None:
  for magic, words in _NOT_TEXT.items():
    if re.match(magic, head):
      raise DamagedFile(f"{path} is {words}.")
  if encoding is None and head[:4096].count(0) > 2:
    raise DamagedFile(f"{path} is binary data, not text. Leave the file out.")


def _decode(path: PathLike, blocks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
  head = next(blocks)
  encoding = encoding or charsets.from_first_bytes(head)
  _refuse_binary(path, head, encoding)
  blocks = itertools.chain([head], blocks)
  if encoding is None:
    for block in blocks:
      if not block.isascii():
        break
      yield block.decode()  # The candidates agree on ASCII, so the choice can wait.
    else:
      return
    block += next(blocks, b"")
    encoding, blocks = charsets.from_sample(block), itertools.chain([block], blocks)
    if encoding in _GUESSES and str(path) not in _announced:
      _announced.add(str(path))
      log.info(f"{path} is not UTF-8: reading it as {_GUESSES[encoding]}.")
  decoder = _decoder(encoding)
  yield from map(decoder.decode, blocks)
  yield decoder.decode(b"", final=True)


def read_text(
  path: PathLike, encoding: str | None = None, on_read: Callable[[int], None] | None = None
) -> Iterator[str]:
  """A file's text, a part at a time, with every kind of line ending as a line feed.

  Bytes that cannot be decoded are left as a mark for `fault_in`, so that the caller can name or
  skip their record. `on_read` hears how many of the file's own bytes have been read.
  """
  newlines, lines, before = io.IncrementalNewlineDecoder(None, translate=True), 0, "\n"
  try:
    for decoded in _decode(path, _byte_blocks(path, on_read), encoding):
      # Files that were joined end to end have a byte-order mark where each began.
      if text := (before + newlines.decode(decoded)).replace("\n\ufeff", "\n")[1:]:
        lines, before = lines + text.count("\n"), text[-1]
        yield text
  except (EOFError, lzma.LZMAError, zlib.error, OSError) as error:
    if isinstance(error, OSError) and error.filename:
      raise DamagedFile(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    raise DamagedFile(
      f"{path} cannot be read past line {lines}: it is cut short or damaged ({error}). Copy or "
      "download it again."
    ) from None
  if rest := newlines.decode("", final=True):
    yield rest


def fault_in(text: str) -> tuple[int, str] | None:
  """Where text from `read_text` first is not text, and the words for that."""
  if ("\0" not in text and _UNDECODABLE not in text) or not (found := _FAULT.search(text)):
    return None
  if found[0] == "\0":
    return found.start(), "this is binary data, not text. Remove it, or leave the file out"
  return found.start(), (
    "the text is not UTF-8, nor clearly UTF-16, GB18030 or Windows-1252. Save the file as UTF-8"
  )


def read_lines(path: PathLike, encoding: str | None = None) -> Iterator[str]:
  """The lines of a text file, without their endings. Raises `plmx.Error` at one that is no text."""
  number, unfinished = 0, ""
  for text in itertools.chain(read_text(path, encoding), [None]):
    if text is None:
      lines = [unfinished] if unfinished else []
    else:
      *lines, unfinished = (unfinished + text).split("\n")
    for line in lines:
      number += 1
      if fault := fault_in(line):
        raise Error(f"{path}, line {number}: {fault[1]}.")
      yield line
    if len(unfinished) > _LONGEST_LINE:
      raise Error(
        f"{path}, line {number + 1}: it has over {_LONGEST_LINE:,} characters. Put each record on "
        "a line of its own."
      )
