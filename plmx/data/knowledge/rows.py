"""Streams the rows of a narrow table that may be far too long to hold as records."""

import contextlib
import csv
import itertools
from collections.abc import Collection, Iterator, Sequence

from plmx.data.task_files.records import as_count, plain, shown
from plmx.data.text_files import read_lines
from plmx.errors import Error
from plmx.files import PathLike

_DELIMITERS = ("\t", ";", ",", " ")
_LOOKED_AT = 50


def _cells(line: str, delimiter: str) -> list[str]:
  if delimiter == " ":
    return line.split()
  cells = line.split(delimiter)
  if delimiter != "\t" and '"' in line:
    cells = [line]  # If a cell is too long for `csv`, the caller names the line.
    with contextlib.suppress(csv.Error):
      cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
  elif all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells):
    cells = [cell[1:-1] for cell in cells]  # Between tabs, a quote is otherwise part of a name.
  cells = [cell.strip() for cell in cells]
  while cells and not cells[-1]:
    cells.pop()
  return cells


def read_rows(
  path: PathLike, names: tuple[str, ...], headers: Sequence[Collection[str]] = ()
) -> Iterator[tuple[int, list[str]]]:
  """Each line's number and its cells, which are these `names`.

  A first line that is one number counts the others, as in OpenKE's files. One that has one of the
  `headers` of each cell gives the columns' order. Lines at the top that start with "# " are notes.
  """
  lines: Iterator[tuple[int, str]]
  lines = ((n, line) for n, line in enumerate(read_lines(path), 1) if line.strip(" \t;,"))
  lines = itertools.dropwhile(lambda numbered: numbered[1].startswith("# "), lines)
  top = list(itertools.islice(lines, _LOOKED_AT))
  delimiter = max(
    _DELIMITERS, key=lambda mark: sum(len(_cells(line, mark)) == len(names) for _, line in top)
  )
  first, promised, count = _cells(top[0][1], delimiter) if top else [], None, 0
  order = [n for known in headers for n, cell in enumerate(first) if plain(cell) in known]
  has_header = sorted(order) == list(range(len(names))) and len(first) == len(names)
  if len(first) == 1 and as_count(first[0]) >= 0:
    promised, top = int(first[0]), top[1:]
  elif has_header:
    top = top[1:]
  for count, (number, line) in enumerate(itertools.chain(top, lines), 1):  # noqa: B007
    cells = _cells(line, delimiter)
    if len(cells) != len(names) or not all(cells):
      raise Error(
        f"{path}, line {number}: found {shown(line)}, but a line must be {', '.join(names)}, with "
        "tabs between them. Mend or remove it."
      )
    yield number, [cells[n] for n in order] if has_header else cells
  if promised not in (None, count):
    raise Error(
      f"{path} announces {promised:,} lines, but has {count:,}. It may be cut short: copy it again."
    )


def read_numbering(path: PathLike) -> list[str]:
  """The names of a file such as OpenKE's entity2id.txt, in the order of their numbers."""
  found: dict[int, str] = {}
  for line, (name, number) in read_rows(path, ("a name", "its number")):
    if as_count(number) < 0 or found.setdefault(int(number), name) is not name:
      raise Error(f"{path}, line {line}: {number} is no number, or is used twice. Mend it.")
  if sorted(found) != list(range(len(found))) or len(set(found.values())) < len(found):
    raise Error(f"{path} must number distinct names from 0, without a gap. Copy it again.")
  return [found[number] for number in range(len(found))]
