"""JSON Lines: `text`, and optionally `id`, `title`, `links` and `mentions`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plmx.data_pipelines.documents import Document, Mention, content_id
from plmx.data_pipelines.sources import read_lines
from plmx.errors import Error


def _identifier(value: Any, field: str) -> str:
  if isinstance(value, bool) or not isinstance(value, str | int):
    raise ValueError(f"{field} must be a string or a whole number, but is {json.dumps(value)[:40]}")
  return str(value)


def _list(record: dict[str, Any], field: str) -> list[Any]:
  items = record.get(field) or []
  if not isinstance(items, list):
    raise ValueError(f"`{field}` must be a list")
  return items


def _mention(item: Any, text: str) -> Mention:
  if not isinstance(item, dict) or not {"start", "end", "entity"} <= item.keys():
    raise ValueError("each mention must be an object with `start`, `end` and `entity`")
  start, end = item["start"], item["end"]
  if not (type(start) is type(end) is int and 0 <= start < end <= len(text)):
    raise ValueError(
      f"the mention from {start} to {end} is not inside the text's {len(text)} characters"
    )
  return Mention(start, end, _identifier(item["entity"], "a mention's `entity`"))


def _document(record: Any) -> Document:
  if not isinstance(record, dict) or not isinstance(text := record.get("text"), str):
    found = f"has the keys {list(record)}" if isinstance(record, dict) else "is not an object"
    raise ValueError(f"each line must be an object whose `text` is a string, but this one {found}")
  document = Document(
    id=content_id(text) if record.get("id") is None else _identifier(record["id"], "`id`"),
    text=text,
    title=_identifier(record.get("title") or "", "`title`"),
    links=[_identifier(link, "each of `links`") for link in _list(record, "links")],
    mentions=sorted(_mention(item, text) for item in _list(record, "mentions")),
  )
  # JSON can spell half of a surrogate pair, which no tokenizer takes.
  "".join([*document[:3], *document.links, *(m.entity for m in document.mentions)]).encode()
  return document


def read(path: Path) -> Iterator[Document]:
  for number, line in enumerate(read_lines(path), start=1):
    if not line.strip():
      continue
    try:
      yield _document(json.loads(line))
    except json.JSONDecodeError as error:
      raise Error(
        f"{path}, line {number}: broken JSON at column {error.colno} ({error.msg}). Mend or remove "
        "the line; each line must be one JSON object."
      ) from None
    except (ValueError, RecursionError) as error:
      raise Error(f"{path}, line {number}: {error}. Mend or remove the line.") from None
