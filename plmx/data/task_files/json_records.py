"""JSON and JSON Lines, with the line of every object."""

import json
import re
from collections.abc import Iterator
from typing import Any

from plmx.data.task_files.records import Record, Table, plain, shown
from plmx.errors import Error

_STRING_OR_MARK = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|[{}\n]')
_GAP = re.compile(r"(?:[\s,\ufeff]|(?:#|//)[^\n{}]*)*+")
_START = re.compile(r'\s*(\[\s*)?\{\s*("(?:[^"\\\n]|\\.)*"\s*:|\})|\s*\[\s*[\["\]]')
_WRAPPERS = ("data", "records", "examples", "rows", "items")


def looks_like_json(text: str) -> bool:
  gap = _GAP.match(text)
  return bool(gap and _START.match(text, gap.end()))


def _object_lines(text: str) -> Iterator[int]:
  """The line on which each object opens, in the order in which they close."""
  line, opened = 1, []
  for found in _STRING_OR_MARK.finditer(text):
    mark = text[found.start()]
    if mark == "\n":
      line += 1
    elif mark == "{":
      opened.append(line)
    elif mark == "}" and opened:
      yield opened.pop()


def parse_json(text: str, source: str) -> list[tuple[int, Any]]:
  """Each top-level value with its line. Every object is a `Record`."""
  lines = _object_lines(text)
  decoder = json.JSONDecoder(
    object_pairs_hook=lambda pairs: Record(pairs, f"{source}, line {next(lines, '?')}")
  )
  values: list[tuple[int, Any]] = []
  at, counted, line = 0, 0, 1
  while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
    line, counted = line + text.count("\n", counted, at), at
    try:
      value, at = decoder.raw_decode(text, at)
    except json.JSONDecodeError as error:
      # A line of JSON Lines that is cut short is noticed only on a later one.
      at_fault = line if values else error.lineno
      raise Error(
        f"{source}, line {at_fault}: not valid JSON ({error.msg.removesuffix(' at')}). Mend or "
        "remove it."
      ) from None
    except (RecursionError, ValueError):
      raise Error(
        f"{source}, line {line}: the JSON is nested too deeply, or has a number of thousands of "
        "digits. Mend or remove it."
      ) from None
    values.append((line, value))
  return values


def _as_record(value: Any, place: str) -> Record:
  if isinstance(value, Record):
    return value
  if isinstance(value, str):
    return Record({"text": value}, place)
  raise Error(f"{place}: found {shown(value)}. Write each example as an object with named fields.")


def _unwrapped(whole: Record) -> list[Any]:
  """The records of a file that is one object."""
  for name in _WRAPPERS:
    if isinstance(inner := whole.find(name), list):
      return inner
  if len(whole) > 1 and all(isinstance(item, Record) for item in whole.values()):
    return [Record({"id": key, **item}, item.place) for key, item in whole.items()]
  return [whole]


def _is_header(record: Record) -> bool:
  """MRQA's first line, or column names that were converted as if they were a row."""
  echoes = [isinstance(value, str) and plain(value) == plain(key) for key, value in record.items()]
  return list(map(plain, record)) == ["header"] or sum(echoes) >= max(2, len(record) - 1)


def read_json(text: str, source: str) -> Table:
  values = parse_json(text, source)
  if len(values) == 1 and isinstance(whole := values[0][1], list | Record):
    form, items = "JSON", whole if isinstance(whole, list) else _unwrapped(whole)
    records = [_as_record(item, f"{source}, item {n}") for n, item in enumerate(items, 1)]
  else:
    form, records = "JSON Lines", [_as_record(v, f"{source}, line {line}") for line, v in values]
  if records and _is_header(records[0]):
    return Table(source, f"{form} whose first record is a header", records[1:])
  return Table(source, form, records)
