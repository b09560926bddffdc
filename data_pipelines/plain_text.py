"""Plain text, in which a document is a file, a line, or a block between blank lines."""

import re
import statistics
from collections.abc import Iterable, Iterator

from plmx.data_pipelines import blocks
from plmx.data_pipelines.blocks import Block, Source
from plmx.data_pipelines.documents import Document, Record, content_id

WORDS = {
  "file": "plain text, a document a file",
  "line": "plain text, a document a line",
  "block": "plain text, with blank lines between documents",
  "spaced": "double-spaced plain text, with wider gaps between documents",
}
_ENDINGS = {
  "file": re.compile("(?!)"),
  "line": re.compile("\n"),
  "block": re.compile(r"\n[^\S\n]*\n"),
  "spaced": re.compile(r"\n[^\S\n]*\n[^\S\n]*\n"),
}
_GAP = re.compile(r"\n\s*")
_SEVERAL_FILES, _MANY_FILES = 4, 20
_MOST_LINES = 5000  # In a file that is one document.


def layout_within(head: str) -> str:
  """How a file that starts like this divides into documents."""
  gaps = {min(gap.count("\n"), 3) for gap in _GAP.findall(head.strip())}
  if len(gaps) < 2:
    return "line"
  return "block" if 1 in gaps else "spaced"


def each_is_a_document(heads: Iterable[tuple[str, bool]], num_files: int) -> bool:
  """Decided once for all files, from some of their starts and whether each is the whole file."""
  if num_files < _SEVERAL_FILES:
    return False
  are_short, layouts = [], set()
  for head, is_whole in heads:
    are_short.append(is_whole and len(_GAP.findall(head)) < _MOST_LINES)
    layouts.add(layout_within(head))
  return statistics.mean(are_short) > 0.5 and (num_files >= _MANY_FILES or layouts == {"line"})


def _parse(block: Block) -> Iterator[Record]:
  for start, stop in block.ranges(_ENDINGS[block.context]):
    text = "\n".join(filter(None, map(str.strip, block.content[start:stop].split("\n"))))
    if text or block.context == "file":
      yield block.fault_between(start, stop) or Document(content_id(text), text)


def read(source: Source, layout: str) -> Iterator[Block]:
  way_out = f"It was read as {WORDS[layout]}: split it, or choose otherwise with --documents"
  return blocks.cut(source, _ENDINGS[layout], _parse, layout, way_out)
