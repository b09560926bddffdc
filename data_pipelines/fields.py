"""A document from named fields: its text, and optionally `id`, `title`, `links` and `mentions`."""

from collections.abc import Iterable, Iterator
from typing import Any

from plmx.data import text_files
from plmx.data_pipelines import blocks
from plmx.data_pipelines.blocks import Block
from plmx.data_pipelines.documents import Document, Mention, Record, bad_record, content_id
from plmx.errors import Error

OPTIONAL = ("id", "title", "links", "mentions")


def _whole(value: Any) -> Any:
  """A table with gaps in a column of whole numbers writes 12 as 12.0."""
  return int(value) if isinstance(value, float) and value.is_integer() else value


def _identifier(value: Any, field: str) -> str:
  value = _whole(value)
  if isinstance(value, bool) or not isinstance(value, str | int):
    raise ValueError(f"{field} must be a string or a whole number, but is {repr(value)[:40]}")
  return str(value)


def _list(record: dict[str, Any], field: str) -> list[Any]:
  items = record.get(field) or []
  if not isinstance(items, list):
    raise ValueError(f"`{field}` must be a list")
  return items


def _mention(item: Any, text: str) -> Mention:
  if not isinstance(item, dict) or not {"start", "end", "entity"} <= item.keys():
    raise ValueError("each mention must be an object with `start`, `end` and `entity`")
  if item["entity"] == "":
    raise ValueError("a mention's `entity` is empty")
  start, end = _whole(item["start"]), _whole(item["end"])
  if not type(start) is type(end) is int:
    raise ValueError(f"a mention's offsets must be whole numbers, but are {start!r} and {end!r}")
  if not 0 <= start < end <= len(text):
    raise ValueError(
      f"the mention from {start} to {end} is not inside the text's {len(text)} characters"
    )
  return Mention(start, end, _identifier(item["entity"], "a mention's `entity`"))


def document(record: dict[str, Any], text_column: str) -> Document:
  """Raises ValueError if the fields are not those of a document."""
  if text_column not in record:
    raise ValueError(
      f"there is no `{text_column}` among the keys {list(record)} (--text_column names another)"
    )
  text = "" if record[text_column] is None else record[text_column]
  if not isinstance(text, str):
    raise ValueError(f"`{text_column}` must be a string, but is {repr(text)[:40]}")
  if len(text) > text_files.LONGEST_RECORD:
    raise ValueError(blocks.TOO_LONG)
  has_id = record.get("id") not in (None, "")
  found = Document(
    id=_identifier(record["id"], "`id`") if has_id else content_id(text),
    text=text,
    title=_identifier(record.get("title") or "", "`title`"),
    links=[_identifier(link, "each of `links`") for link in _list(record, "links")],
    mentions=sorted(_mention(item, text) for item in _list(record, "mentions")),
  )
  # JSON can spell half of a surrogate pair, which no tokenizer takes.
  "".join([*found[:3], *found.links, *(m.entity for m in found.mentions)]).encode()
  return found


def missing_column(place: object, text_column: str, columns: list[str]) -> Error:
  return Error(
    f"{place} has no column `{text_column}`, only {columns!r:.300}. Name the one that holds the "
    "text with `plmx prepare --text_column`."
  )


def from_row(place: str, record: dict[str, Any], text_column: str) -> Record:
  try:
    return document(record, text_column)
  except ValueError as error:
    return bad_record(place, f"{error}. Mend or remove it")


def _size(record: Record) -> int:
  return 1 + (len(record.text) if isinstance(record, Document) else 0)


def as_blocks(records: Iterable[Record]) -> Iterator[Block]:
  """For formats that are quick to read, and that cannot be cut without reading them."""
  for run in blocks.gather(records, _size, blocks.BLOCK_SIZE):
    yield blocks.holding(run, sum(map(_size, run)))
