"""`read_fields` for millions of rows: Arrow splits a text file in which every row is plain."""

import codecs
import itertools
from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from plmx.data import tables
from plmx.data.tables.records import Options
from plmx.data.tables.values import as_count, plain
from plmx.data.text_files import Source, fault_in

_MARKS = {"tabs": "\t", "semicolons": ";", "commas": ",", "bars": "|", "spaces": " "}
_PIECES_AT_ONCE = 1 << 16
_SPACE = r"\pZ\x09-\x0d\x1c-\x1f\x85"  # What Python strips, in RE2's words.
# A cell that may be quoted, has space around it, or spells an object.
_NOT_PLAIN = rf'^["{{{_SPACE}]|[{_SPACE}]$'
_ORDINARY = bytes(range(ord("!"), ord("~") + 1)).translate(None, b'"{') + b"\r\n"
_RULED = r"^[-=_]+$"


def _content(source: Source, first_line: str) -> bytes | None:
  """In UTF-8. A file that is that already is not decoded, since Arrow checks it."""
  with source.open() as file:
    is_raw = source.encoding == "utf-8" and file.peek().startswith(first_line.encode())
    content = file.read() if is_raw else b""
  if not is_raw:
    blocks, pieces = [], source.pieces()
    while block := "".join(itertools.islice(pieces, _PIECES_AT_ONCE)):
      blocks.append(block.encode(errors="surrogatepass"))
    content = b"".join(blocks)
  return None if b"\0" in content or codecs.BOM_UTF8 in content else content


def _split(content: bytes, mark: str, width: int, skipped: int) -> list[pa.ChunkedArray] | None:
  names = list(map(str, range(width)))
  try:
    return pyarrow.csv.read_csv(
      pa.BufferReader(content),
      pyarrow.csv.ReadOptions(column_names=names, skip_rows=skipped),
      pyarrow.csv.ParseOptions(delimiter=mark, quote_char=False),
      pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    ).columns
  except pa.ArrowInvalid:
    return None


def _has(column: pa.ChunkedArray, pattern: str) -> bool:
  return bool(pc.any(pc.match_substring_regex(column, pattern)).as_py())


def _are_plain(columns: list[pa.ChunkedArray], content: bytes, mark: str) -> bool:
  if not all(pc.min(pc.binary_length(column)).as_py() for column in columns):
    return False
  if _has(pc.unique(columns[1]), _RULED):
    return False
  if not content.translate(None, _ORDINARY + mark.encode()):  # Far quicker than the pattern.
    return True
  not_plain = f"{_NOT_PLAIN}|[{_SPACE}]" if mark == " " else _NOT_PLAIN
  return not any(_has(column, not_plain) for column in columns)


def read_columns(
  source: Source, fields: Mapping[str, Collection[str]]
) -> list[pa.ChunkedArray] | None:
  """The cells that `read_fields` gives, by column. None if it takes that to read them, or to say
  what is wrong with them.
  """
  names = [{plain(name), *others} for name, others in fields.items()]
  stream = tables.open_table(source, Options(fields=names))
  marks = [mark for name, mark in _MARKS.items() if stream.form.startswith(f"separated by {name}")]
  if not marks or not (top := list(itertools.islice(stream.records(), 1))):
    return None
  mark, first_line = marks[0], source.head()[0].partition("\n")[0]
  header = first_line.split(mark) if stream.named else None
  count = as_count(first_line.strip()) if not header else -1
  skipped = int(bool(header) or count >= 0)
  if (
    top[0].line != 1 + skipped
    or fault_in(first_line)
    or not (content := _content(source, first_line))
  ):
    return None
  if not (columns := _split(content, mark, len(fields), skipped)) or count not in (
    -1,
    len(columns[0]),
  ):
    return None
  if not _are_plain(columns, content, mark):
    return None
  if not header:
    return columns
  # Files that were joined repeat their header.
  if len(header) != len(columns) or pc.any(pc.equal(columns[1], header[1])).as_py():
    return None
  keys = [top[0].key(*sorted(known)) for known in names]
  return [columns[list(top[0]).index(key or "")] for key in keys] if all(keys) else None
