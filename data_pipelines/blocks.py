"""Cuts a file into blocks of whole records, which any worker can parse without the file."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from plmx.data import text_files
from plmx.data.tables.records import Dropped, bad_record
from plmx.data.text_files import LONGEST_RECORD, Source
from plmx.data_pipelines.documents import Parsed

BLOCK_SIZE = 1 << 16
TOO_LONG = f"the record is longer than the limit of {LONGEST_RECORD:,} characters"
_READ_SIZE = 1 << 20
_LONGEST_ENDING = 256  # How far a record's ending may reach across two reads.


class Block(NamedTuple):
  parser: Callable[["Block"], Iterable[Parsed]]  # A module's own function, so that it pickles.
  path: str
  first: int  # The number of the line or row that the content starts on.
  content: Any  # Text, or a list of rows.
  size: int
  context: Any = None  # What the parser must know of the file as a whole.
  is_last: bool = False

  def records(self) -> Iterable[Parsed]:
    return self.parser(self)

  def place(self, offset: int) -> str:
    """The file and line of an offset into the text."""
    return f"{self.path}, line {self.first + self.content.count(chr(10), 0, offset)}"

  def fault_between(self, start: int, stop: int) -> Dropped | None:
    """If this range holds bytes that were not text."""
    fault = text_files.fault_in(self.content[start:stop])
    return bad_record(self.place(start + fault[0]), fault[1]) if fault else None

  def ranges(self, ending: re.Pattern[str]) -> Iterator[tuple[int, int]]:
    """Each record with its ending, then whatever follows the last."""
    start = 0
    for found in ending.finditer(self.content):
      yield start, found.end()
      start = found.end()
    yield start, len(self.content)


def _content(block: Block) -> list[Parsed]:
  return block.content


def holding(records: list[Parsed], size: int = 0) -> Block:
  """A block of records that need no parsing."""
  return Block(_content, "", 0, records, size)


def _last_end(ending: re.Pattern[str], text: str, start: int, stop: int) -> int:
  return max((found.end() for found in ending.finditer(text, start, stop)), default=start)


def cut(
  source: Source,
  ending: re.Pattern[str],
  parser: Callable[[Block], Iterable[Parsed]],
  context: Any = None,
  way_out: str = "Split or remove it",
) -> Iterator[Block]:
  """Blocks that each stop at an `ending`. Memory stays bounded, however long a record is."""
  pending, start, line, is_skipping = "", 0, 1, False

  def take(stop: int) -> Block:
    nonlocal start, line
    block = Block(parser, source.path, line, pending[start:stop], stop - start, context)
    start, line = stop, line + block.content.count("\n")
    return block

  try:
    for pieces in gather(source.text(source.map_with), len, _READ_SIZE):
      pending, start = "".join([pending[start:], *pieces]), 0
      while True:
        if is_skipping:
          found = ending.search(pending, start)
          take(found.end() if found else max(start, len(pending) - _LONGEST_ENDING))
          if is_skipping := not found:
            break
        elif found := ending.search(pending, start + BLOCK_SIZE, start + LONGEST_RECORD):
          yield take(found.end())
        elif len(pending) - start <= LONGEST_RECORD:
          break
        elif (stop := _last_end(ending, pending, start, start + LONGEST_RECORD)) > start:
          yield take(stop)
        else:
          is_skipping = True
          blank_lines = len(pending) - start - len(pending[start:].lstrip("\n"))
          place = f"{source.path}, line {line + blank_lines}"
          yield holding([bad_record(place, f"{TOO_LONG}. {way_out}")])
  except text_files.DamagedFile:
    if not is_skipping:
      yield take(_last_end(ending, pending, start, len(pending)))
    raise
  if not is_skipping:
    yield take(len(pending))._replace(is_last=True)


def gather(items: Iterable[Any], size_of: Callable[[Any], int], size: int) -> Iterator[list[Any]]:
  """Runs of items of about `size` in all. Those read before a damaged place are still yielded."""
  run, total = [], 0
  try:
    for item in items:
      run.append(item)
      total += size_of(item)
      if total >= size:
        yield run
        run, total = [], 0
  except text_files.DamagedFile:
    yield run
    raise
  if run:
    yield run
