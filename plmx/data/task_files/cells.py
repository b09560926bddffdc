"""Splits delimited text into cells.

The `csv` module needs to be told whether quotes are markup, and when told wrongly it merges rows
without a word. Task files come both ways, so here a quote is markup only if it is well formed and
leaves the row as wide as its neighbours.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from plmx.data.task_files.records import as_number

_BLANK = re.compile(r"\s*|\s*[-=_]{3,}\s*")
_MOST_CATEGORIES = 100


class Row(NamedTuple):
  line: int
  cells: list[str]


def is_blank(cells: Sequence[str]) -> bool:
  """An empty row, or a ruled line. Among several cells, a dash stands for an empty one."""
  return all(_BLANK.fullmatch(cell) or (cell == "-" and len(cells) > 1) for cell in cells)


@functools.cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
  mark = re.escape(delimiter)
  return re.compile(rf' *"((?:[^"]++|"")*+)" *(?={mark}|\n|\Z)|([^{mark}\n]*)')


def _scan(text: str, at: int, delimiter: str) -> tuple[list[re.Match[str]], int]:
  """The cells of the row that starts at `at`, and where it ends. Group 1 is a quoted cell."""
  cells = []
  while found := _cell_pattern(delimiter).match(text, at):
    cells.append(found)
    if not text.startswith(delimiter, found.end()):
      break
    at = found.end() + 1
  return cells, cells[-1].end()


def _unquoted(cells: list[re.Match[str]]) -> list[str]:
  return [cell[2] if cell[1] is None else cell[1].replace('""', '"') for cell in cells]


def split_line(line: str, delimiter: str) -> list[str]:
  return _unquoted(_scan(line, 0, delimiter)[0]) if '"' in line else line.split(delimiter)


def _scan_all(text: str, delimiter: str) -> Iterator[list[re.Match[str]]]:
  at = 0
  while at < len(text):
    cells, end = _scan(text, at, delimiter)
    if not is_blank(_unquoted(cells)):
      yield cells
    at = end + 1


class Survey(NamedTuple):
  """How a text looks when it is split at one delimiter."""

  delimiter: str
  width: int  # Of most rows.
  regularity: float  # The share of rows that are so wide.
  quotes_are_markup: bool
  rows: list[list[str]]  # Those of that width.


def survey(text: str, delimiter: str) -> Survey:
  scanned = list(_scan_all(text, delimiter))
  widths = collections.Counter(map(len, scanned))
  # Titles above a short table must not outvote it.
  width = max(widths, key=lambda w: (widths[w] * (1 if w > 1 else 0.34), w), default=1)
  quoted = sum(cell[1] is not None for row in scanned for cell in row)
  stray = sum('"' in (cell[2] or "") for row in scanned for cell in row)
  rows = [_unquoted(row) for row in scanned if len(row) == width]
  return Survey(delimiter, width, len(rows) / max(len(scanned), 1), quoted > stray, rows)


def is_categorical(values: Sequence[str]) -> bool:
  distinct = set(values)
  return len(distinct) <= min(_MOST_CATEGORIES, len(values) / 2) and max(map(len, distinct)) < 60


def _row_test(seen: Survey) -> Callable[[list[str]], bool]:
  """Tells whether some cells look like a row of their own, by their numbers and categories."""
  tests: dict[int, Callable[[str], bool]] = {}
  for index, values in enumerate(zip(*seen.rows[1:], strict=True)):
    if all(as_number(value) is not None for value in values):
      tests[index] = lambda cell: as_number(cell) is not None
    elif is_categorical(values):
      tests[index] = set(values).__contains__
  # Prose holds commas by chance, but not tabs.
  can_tell = bool(tests) or seen.delimiter == "\t"
  return lambda cells: (
    can_tell and len(cells) == seen.width and all(test(cells[i]) for i, test in tests.items())
  )


def split_rows(text: str, seen: Survey) -> list[Row]:
  """Every row that is not blank. One that no reading makes regular keeps its odd width."""
  delimiter, is_a_row = seen.delimiter, _row_test(seen)

  def alone(line: str) -> list[str]:
    readings = [split_line(line, delimiter), line.split(delimiter)]
    if not seen.quotes_are_markup:
      readings.reverse()
    return next((cells for cells in readings if len(cells) == seen.width), readings[0])

  rows, at, number = [], 0, 1
  while at < len(text):
    scanned, end = _scan(text, at, delimiter)
    lines = [alone(line) for line in text[at:end].split("\n")]
    are_rows = all(is_a_row(cells) or is_blank(cells) for cells in lines)
    if len(lines) > 1 and len(scanned) == seen.width and not are_rows:
      row, used = _unquoted(scanned), len(lines)
    else:
      row, used, end = lines[0], 1, at + len(text[at:end].partition("\n")[0])
    if not is_blank(row):
      rows.append(Row(number, row))
    at, number = end + 1, number + used
  return rows
