"""Finds input files, and reads their lines through any compression."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from plmx.errors import Error
from plmx.files import PathLike

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}


def find_files(inputs: Sequence[PathLike]) -> list[Path]:
  """The files that these files, folders and globs name: sorted, once each, hidden ones left out."""
  found: dict[Path, Path] = {}
  for name in (os.path.expanduser(item) for item in inputs):
    matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
    if not matches:
      raise Error(f"{name} does not exist. Give a file, a folder, a glob or a prepared corpus.")
    inside = (
      glob.glob(f"{glob.escape(m)}/**", recursive=True) if os.path.isdir(m) else [m]
      for m in matches
    )
    paths = sorted(Path(path) for group in inside for path in group if os.path.isfile(path))
    if not paths:
      raise Error(f"{name} holds no files. Point at your text.")
    for path in paths:
      found.setdefault(path.resolve(), path)
  return list(found.values())


def read_lines(path: Path) -> Iterator[str]:
  """The lines of a text file, without their endings. The name's extension is not trusted."""
  number = 0
  try:
    with open(path, "rb") as raw:
      head = raw.read(6)
    opener = next((o for magic, o in _OPENERS.items() if head.startswith(magic)), open)
    with opener(path, "rb") as stream:
      is_utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
      text = io.TextIOWrapper(
        stream, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape"
      )
      for number, line in enumerate(text, start=1):
        if "\0" in line:
          raise Error(f"{path}, line {number}: this is binary data, not text. Leave the file out.")
        line.encode()  # Fails on bytes that were not UTF-8, now that their line is known.
        yield line.removesuffix("\n")
  except UnicodeError:
    raise Error(f"{path}, line {number}: the text is not UTF-8. Save the file as UTF-8.") from None
  except (EOFError, lzma.LZMAError, zlib.error, OSError) as error:
    raise Error(
      f"{path} cannot be read past line {number}: {error}. Copy or download it again."
    ) from None
