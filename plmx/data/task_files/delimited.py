"""TSV, CSV and plain lines: finds the delimiter, the titles and the header."""

import re
from collections.abc import Sequence

from plmx import log
from plmx.data.task_files import cells
from plmx.data.task_files.cells import Row, Survey
from plmx.data.task_files.columns import KNOWN_NAMES, count_words
from plmx.data.task_files.records import Options, Record, Table, as_number, plain, shown, warn_of
from plmx.errors import Error

_FORMS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
_SURVEYED = 400_000  # Characters.
_MOST_TITLE_ROWS, _MOST_COLUMNS = 10, 16_384  # The widest sheet that Excel saves.
_SENTENCE_ENDS = tuple(".!。！？")
_NO_VALUE = re.compile(r"nan|n/?a|null|none|inf|#\S+[!?]", re.IGNORECASE)
_TOTAL = ("total", "sum", "grandtotal", "合计", "总计")
_EXCEL_HINT = re.compile(r'"?sep=([\t;,|])"?\n')


def _is_number(cell: str) -> bool:
  return as_number(cell) is not None


def _could_be_names(row: Sequence[str]) -> bool:
  return not any(_is_number(cell) or len(cell) > 60 or count_words(cell) > 5 for cell in row)


def _is_a_table(seen: Survey) -> bool:
  """Whether anything but punctuation in prose speaks for this delimiter."""
  columns = list(zip(*seen.rows[1:] or seen.rows, strict=True))
  return (
    seen.quotes_are_markup
    or any(_could_be_names(row) and KNOWN_NAMES & set(map(plain, row)) for row in seen.rows[:5])
    or any(all(map(_is_number, values)) or cells.is_categorical(values) for values in columns)
  )


def _choose_delimiter(text: str, options: Options) -> Survey:
  if hint := _EXCEL_HINT.match(text):
    return cells.survey(text[hint.end() : _SURVEYED], hint[1])
  allowed = {"tsv": "\t", "csv": ";,"}.get(options.format or "", "".join(_FORMS))
  head = text[:_SURVEYED]
  surveys = [cells.survey(head, mark) for mark in allowed if mark == allowed[0] or mark in head]
  first = next(line for line in text.split("\n", _MOST_TITLE_ROWS) if line.strip() or not line)
  if plain(first) in KNOWN_NAMES and len(surveys[0].rows[0] if surveys[0].rows else "") == 1:
    return surveys[0]  # One named column, whatever punctuation its texts hold.
  trusted = options.labelled or options.format or options.num_texts == 2
  tables = [
    s for s in surveys if s.width > 1 and (trusted or s.delimiter == "\t" or _is_a_table(s))
  ]
  # Commas come late, because decimal commas are as regular as the semicolons between them.
  return max(
    tables,
    key=lambda s: (
      s.delimiter == "\t" or _is_a_table(s),
      s.regularity + 0.3 * (s.delimiter != ","),
    ),
    default=surveys[0],
  )


def _is_header(row: list[str], below: list[list[str]], options: Options) -> bool:
  if len(row) > 1 and sum(bool(cell.strip()) for cell in row) < 2:
    return False
  asked = [*(options.text_columns or ()), options.label_column]
  asked_names = {plain(n) for n in asked if isinstance(n, str) and not n.isdecimal()}
  if asked_names & set(map(plain, row)):
    return True
  if not _could_be_names([cell for cell in row if not cell.strip().isdecimal() or len(row) < 4]):
    return False
  others = [cells for cells in below if cells != row and len(cells) == len(row)]
  columns = list(zip(*others, strict=True)) or [()] * len(row)
  novel = [(name, values) for name, values in zip(row, columns, strict=True) if name not in values]
  if any(plain(name) in KNOWN_NAMES for name, _ in novel):
    return True
  # A first row of data with a spoilt label must get its error, and not pass for a header.
  if any(cell.strip().endswith(_SENTENCE_ENDS) or _NO_VALUE.fullmatch(cell) for cell in row):
    return False
  return len(novel) == len(row) > 1 and any(
    values
    and plain(name)
    and not _is_number(name)
    and (all(map(_is_number, values)) or cells.is_categorical(values))
    for name, values in novel
  )


def _split_top(rows: list[Row], width: int, options: Options) -> tuple[list[Row], Row | None]:
  """The titles, and the header below them if there is one."""

  def is_title(row: Row, most_cells: int) -> bool:
    return sum(bool(cell.strip()) for cell in row.cells) <= most_cells

  top = rows[:_MOST_TITLE_ROWS]
  if options.header is not False:
    # Names that plmx knows outrank a title that merely differs from the rows below it.
    found = [
      n
      for n, row in enumerate(top if width > 1 else top[:1])
      if len(row.cells) >= width
      and _is_header(row.cells, [r.cells for r in rows[n + 1 : n + 2000]], options)
    ]
    known = [n for n in found if len(KNOWN_NAMES & set(map(plain, rows[n].cells))) >= min(width, 2)]
    for n in known[:1] or found[:1]:
      if known or all(is_title(row, width - 1) or len(row.cells) != width for row in rows[:n]):
        return rows[:n], rows[n]
  count = next((n for n, row in enumerate(top) if width == 1 or not is_title(row, 1)), 0)
  return rows[:count], rows[count] if options.header else None


def _names(header: Row, width: int) -> list[str]:
  """Unnamed and repeated columns go by their numbers."""
  names, taken = [], {""}
  for number, cell in enumerate(header.cells[:width], 1):
    names.append(f"{cell.strip()} {number}".strip() if plain(cell) in taken else cell.strip())
    taken.add(plain(names[-1]))
  return names


def _is_sts_benchmark(rows: list[Row]) -> bool:
  """Its release has seven columns, and on some rows two more that credit the sentences."""
  scored = sum(len(row.cells) in (7, 9) and _is_number(row.cells[4]) for row in rows)
  return scored > 0.9 * len(rows) and {7, 9} <= {len(row.cells) for row in rows}


def _without_empty_end(rows: list[Row], width: int) -> tuple[list[Row], int]:
  """Spreadsheets may end every row in a delimiter."""
  while width > 1 and not any(row.cells[-1].strip() for row in rows if len(row.cells) >= width):
    rows = [Row(line, row[:-1] if len(row) >= width else row) for line, row in rows]
    width -= 1
  return rows, width


def _is_total(row: list[str]) -> bool:
  first, *rest = [cell for cell in row if cell.strip()]
  return plain(first) in _TOTAL and bool(rest) and all(map(_is_number, rest))


def read_delimited(text: str, source: str, options: Options) -> Table:
  seen = _choose_delimiter(text, options)
  rows, width = cells.split_rows(text, seen), seen.width
  if _EXCEL_HINT.match(text):
    rows = rows[1:]
  if not rows:
    return Table(source, "", [])
  if wide := next((row for row in rows if min(len(row.cells), width) > _MOST_COLUMNS), None):
    raise Error(
      f"{source}, line {wide.line}: over {_MOST_COLUMNS:,} columns. Remove those that the task "
      "does not need, or save the file as JSON Lines."
    )
  rows, width = _without_empty_end(rows, width)
  titles, header = _split_top(rows, width, options)
  rows = rows[len(titles) + bool(header) :]
  if rows and _is_total(rows[-1].cells):
    log.warn(f"{source}, line {rows.pop().line}: taken for a row of totals, and skipped.")
  for title in titles:
    log.info(f"{source}, line {title.line}: taken for a title: {shown(title.cells[0])}")
  if header:
    width = max(width, *(n for n, cell in enumerate(header.cells, 1) if cell.strip()), 0)
    repeats = [f"{source}, line {row.line}" for row in rows if row.cells == header.cells]
    warn_of(repeats, "row(s) repeat the header and are skipped")
    rows = [row for row in rows if row.cells != header.cells]
  elif _is_sts_benchmark(rows):
    rows, width = [Row(line, row[:7] if len(row) == 9 else row) for line, row in rows], 7
  names = _names(header, width) if header else [str(n) for n in range(1, width + 1)]
  records = []
  for line, row in rows:
    if len(row) < width or any(cell.strip() for cell in row[width:]):
      way_out = "Add what is missing" if len(row) < width else "Quote the cell that holds one"
      raise Error(
        f"{source}, line {line}: {len(row)} cell(s) between {_FORMS[seen.delimiter]}, but "
        f"{'the header has' if header else 'most rows have'} {width}: "
        f"{shown(seen.delimiter.join(row))}. {way_out}, or remove the row."
      )
    records.append(Record(zip(names, map(str.strip, row), strict=False), f"{source}, line {line}"))
  form = f"separated by {_FORMS[seen.delimiter]}" if width > 1 else "one text a line"
  top = f"header on line {header.line}" if header else "no header"
  return Table(source, f"{form}, {top}", records, named=bool(header))
