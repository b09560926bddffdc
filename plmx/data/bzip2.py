"""Unpacks bzip2. A file may be many streams end to end, and any process can unpack one of those."""

import bz2
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

STREAM_START = re.compile(rb"BZh[1-9]1AY&SY")  # The header, and that of its first block.
PARCEL_BYTES = 1 << 20
_MOST_PACKED, _MOST_UNPACKED = 1 << 23, 1 << 26  # In one parcel.
_READ_BYTES = 1 << 16
_PADDING = b"\0\r\n"

# From a function and keyed items to each key with `function(anything, item)`, in order.
Map = Callable[[Callable[[Any, Any], Any], Iterable[tuple[Any, Any]]], Iterator[tuple[Any, Any]]]


def unpack(file: BinaryIO) -> Iterator[bytes]:
  """From where the file stands. `bz2.open` would stop quietly at a damaged later stream."""
  stream, packed = None, b""
  while packed := packed or file.read(_READ_BYTES):
    if stream is None and not (packed := packed.lstrip(_PADDING)):
      continue
    stream = stream or bz2.BZ2Decompressor()
    yield stream.decompress(packed, _READ_BYTES)
    while not (stream.eof or stream.needs_input):
      yield stream.decompress(b"", _READ_BYTES)
    stream, packed = (None, stream.unused_data) if stream.eof else (stream, b"")
  if stream:
    raise EOFError("it ends inside a compressed stream")


def _parcels(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
  """Runs of whole streams, each after the offset of its end. They stop at a very long stream."""
  pending = b""
  while more := file.read(PARCEL_BYTES):
    pending += more
    if cut := max((found.start() for found in STREAM_START.finditer(pending)), default=0):
      yield file.tell() - len(pending) + cut, pending[:cut]
      pending = pending[cut:]
    if len(pending) > _MOST_PACKED:
      return
  yield file.tell(), pending


def _unpack_parcel(_: Any, parcel: bytes) -> bytes | None:
  """None if it is damaged, or too large to hold."""
  content = io.BytesIO()
  try:
    for part in unpack(io.BytesIO(parcel)):
      if content.write(part) and content.tell() > _MOST_UNPACKED:
        return None
  except (OSError, EOFError):
    return None
  return content.getvalue()


def unpack_in_parcels(file: BinaryIO, map_with: Map) -> Iterator[bytes]:
  """As far as that works. The file then stands where `unpack` goes on, and meets any damage."""
  done = file.tell()
  for end, content in map_with(_unpack_parcel, _parcels(file)):
    if content is None:
      break
    yield content
    done = end
  file.seek(done)
