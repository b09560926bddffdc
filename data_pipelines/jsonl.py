"""JSON Lines: one object a line, with the fields of a document."""

import json
import re
from collections.abc import Iterator

from plmx.data_pipelines import blocks, fields, wikiextractor
from plmx.data_pipelines.blocks import Block, Source
from plmx.data_pipelines.documents import Record, bad_record

_ENDING = re.compile("\n")


def _record(line: str, text_column: str) -> Record:
  record = json.loads(line)
  if not isinstance(record, dict):
    raise ValueError("this is not a JSON object")
  document = fields.document(record, text_column)
  if wikiextractor.is_its_json(record):
    return wikiextractor.document(record["url"], document.title, document.text)
  return document


def _parse(block: Block) -> Iterator[Record]:
  for start, stop in block.ranges(_ENDING):
    if not (line := block.content[start:stop].rstrip()):
      continue
    try:
      yield block.fault_between(start, stop) or _record(line, block.context)
    except json.JSONDecodeError as error:
      yield bad_record(
        block.place(start),
        f"broken JSON at column {error.colno} ({error.msg}). Mend or remove the line; each line "
        "must be one JSON object",
      )
    except (ValueError, RecursionError) as error:
      yield bad_record(block.place(start), f"{error}. Mend or remove the line")


def read(source: Source, text_column: str = "text") -> Iterator[Block]:
  return blocks.cut(source, _ENDING, _parse, text_column)
