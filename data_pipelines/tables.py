"""CSV and TSV with a header that names a text column, and optionally `id` and `title`."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from plmx.data import text_files
from plmx.data_pipelines import blocks, fields
from plmx.data_pipelines.blocks import Block, Source
from plmx.data_pipelines.documents import Dropped, Record, bad_record

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 10


def _names(line: str, delimiter: str) -> list[str]:
  return [cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)]


def find_header(head: str, text_column: str, is_table: bool) -> tuple[int, str] | None:
  """How many lines lie above the header, and the delimiter. `is_table`: the file's name says so."""
  lines = head.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER]
  for number, line in enumerate(lines):
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
      names = _names(line, delimiter)
      is_prose = len(names) < 2 or (delimiter != "\t" and f"{delimiter} " in line)
      if text_column.lower() in names and (is_table or not is_prose):
        return number, delimiter if len(names) > 1 else ","
    if not is_table and line.strip() and not line.startswith("sep="):
      break
  return None


def _is_quoted(lines: list[str], delimiter: str) -> bool:
  """Many TSV files leave quote marks bare, where a CSV reader would let one swallow rows."""
  if delimiter != "\t":
    return True
  is_even = len({line.count("\t") for line in lines[:-1] if line.strip()}) == 1
  rows = csv.reader(lines, delimiter="\t", strict=True)
  try:
    cells = list(rows)
  except csv.Error as error:  # The lines may stop inside a cell.
    return "unexpected end" in str(error) and not is_even
  if is_even and len(cells) < rows.line_num:
    return False
  has_quotes = any(line[0] == '"' or '\t"' in line for line in lines)
  return has_quotes and len({len(row) for row in cells[:-1] if row}) == 1


def _lines(texts: Iterable[str], path: object) -> Iterator[str]:
  number, unfinished = 1, ""
  for text in texts:
    *lines, unfinished = (unfinished + text).split("\n")
    yield from (line + "\n" for line in lines)
    number += len(lines)
    if len(unfinished) > text_files.LONGEST_RECORD:
      raise text_files.DamagedFile(f"{path}, line {number}: {blocks.TOO_LONG}. Split or remove it.")
  yield unfinished + "\n"


def _records(source: Source, head: str, text_column: str) -> Iterator[Record]:
  csv.field_size_limit(max(csv.field_size_limit(), text_files.LONGEST_RECORD))
  first_line = head.lstrip().partition("\n")[0]
  if (header := find_header(head, text_column, is_table=True)) is None:
    columns = _names(first_line, max(_DELIMITERS, key=first_line.count))
    raise fields.missing_column(source.path, text_column, columns)
  above, delimiter = header
  head_lines = list(_lines([head], source.path))[above:]
  quoting: Any = csv.QUOTE_MINIMAL if _is_quoted(head_lines, delimiter) else csv.QUOTE_NONE
  yield from (Dropped("lines_above_headers") for n in head.split("\n", above)[:above] if n.strip())
  lines = itertools.islice(_lines(source.text(), source.path), above + 1, None)
  rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
  names, text_column = _names(head_lines[0], delimiter), text_column.lower()
  if names.count(text_column) > 1:
    raise text_files.DamagedFile(f"{source.path} has two columns `{text_column}`. Rename one.")
  while True:
    place = f"{source.path}, line {above + rows.line_num + 2}"
    try:
      cells = next(rows)
    except StopIteration:
      return
    except csv.Error as error:
      end = above + rows.line_num + 1
      yield bad_record(place, f"no row ends by line {end} ({error}). Mend its quote marks")
      continue
    if fault := text_files.fault_in(joined := "".join(cells)):
      yield bad_record(place, fault[1])
    elif not joined.strip():
      continue
    elif len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
      problem = f"the row has {len(cells)} cells, but the header has {len(names)}"
      yield bad_record(place, f"{problem}. Put quote marks round text that holds {delimiter!r}")
    elif [cell.strip().lower() for cell in cells] == names:
      yield Dropped("repeated_headers")
    else:
      used = (text_column, "id", "title")
      row = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name in used}
      yield fields.from_row(place, row, text_column)


def read(source: Source, text_column: str) -> Iterator[Block]:
  return fields.as_blocks(_records(source, source.head()[0], text_column))
