"""Tables that say which entity a page title or a name stands for."""

import itertools
import json
import unicodedata
from collections.abc import Container, Iterator

from plmx.data.knowledge.rows import read_rows
from plmx.data.text_files import read_lines
from plmx.errors import JSON_FAULTS, Error
from plmx.files import PathLike

_NAME_FIELDS = ("title", "label", "name")
_HEADERS = ((*_NAME_FIELDS, "alias", "pagetitle"), ("id", "entity", "qid", "mid", "wikidataid"))
_LOOKED_AT = 1000


def as_title(name: str) -> str:
  """`United_States` and `United States` are one page."""
  return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


def _from_records(path: PathLike) -> Iterator[tuple[str, str]]:
  for number, line in enumerate(read_lines(path), 1):
    if not line.strip():
      continue
    try:
      record = json.loads(line)
      name = next(record[field] for field in _NAME_FIELDS if record.get(field))
      aliases = record.get("aliases") or []
      names = [name, *([aliases] if isinstance(aliases, str) else aliases)]
      pairs = [(str(name), str(record["id"])) for name in names]
      "".join(itertools.chain(*pairs)).encode()  # JSON can spell half a character.
    except (*JSON_FAULTS, StopIteration):
      raise Error(
        f"{path}, line {number}: this is no JSON object with `id` and one of "
        f"{', '.join(_NAME_FIELDS)}. Mend or remove it."
      ) from None
    yield from pairs


def _has_digit(text: str) -> bool:
  return any(map(str.isdigit, text))


def read_names(path: PathLike, ids: Container[str] | None = None) -> Iterator[tuple[str, str]]:
  """Each name and its entity's id, from JSON Lines or from two columns in either order.

  The column of ids is that with more of the known `ids`, or without them, with more digits.
  """
  if next(filter(str.strip, read_lines(path)), "").lstrip().startswith("{"):
    yield from _from_records(path)
    return
  rows = (cells for _, cells in read_rows(path, ("a name", "its id"), _HEADERS))
  top = list(itertools.islice(rows, _LOOKED_AT))
  if not top:
    raise Error(f"{path} has no names. Give a table with a name and its id on each line.")

  def votes(column: int) -> tuple[int, int]:
    cells = [row[column] for row in top]
    return sum(cell in (ids or ()) for cell in cells), sum(map(_has_digit, cells))

  id_column = 0 if votes(0) > votes(1) else 1
  yield from ((row[1 - id_column], row[id_column]) for row in itertools.chain(top, rows))
