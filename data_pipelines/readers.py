"""Chooses a reader for each file, and reads plain text."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from plmx.data_pipelines import jsonl
from plmx.data_pipelines.documents import Document, content_id
from plmx.data_pipelines.sources import read_lines

_LINES_LOOKED_AT = 10_000
_MANY_FILES = 20


def detect_layout(path: Path, num_files: int) -> str:
  """`jsonl`, or what one document of a plain text file is: a `file`, a `block` or a `line`."""
  head = "\n".join(
    line.strip() for line in itertools.islice(read_lines(path), _LINES_LOOKED_AT)
  ).strip()
  if ".jsonl" in path.suffixes or (head.startswith("{") and head[1:].lstrip().startswith('"')):
    return "jsonl"
  if num_files >= _MANY_FILES and head.count("\n") < _LINES_LOOKED_AT // 2:
    return "file"
  if "\n\n" in head:
    return "block"
  return "file" if num_files >= 4 else "line"


def read_documents(paths: Sequence[Path], layouts: Sequence[str]) -> Iterator[Document]:
  for path, layout in zip(paths, layouts, strict=True):
    if layout == "jsonl":
      yield from jsonl.read(path)
    else:
      yield from (Document(content_id(text), text) for text in _plain_texts(path, layout))


def _plain_texts(path: Path, layout: str) -> Iterator[str]:
  lines = (line.strip() for line in read_lines(path))
  if layout == "file":
    yield "\n".join(filter(None, lines))
  elif layout == "line":
    yield from filter(None, lines)
  else:
    yield from ("\n".join(block) for filled, block in itertools.groupby(lines, bool) if filled)
