"""From a path to records. The format is told by content, since extensions mislead."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from plmx.data import text_files, tfds
from plmx.data.task_files import releases
from plmx.data.task_files.delimited import read_delimited
from plmx.data.task_files.json_records import looks_like_json, read_json
from plmx.data.task_files.records import Options, Record, Table, located, shown
from plmx.errors import Error
from plmx.files import PathLike

_FENCED = re.compile(r"```\w*\n(.*)\n```\s*", re.DOTALL)  # As copied from Markdown.


def _with_names(record: dict[str, Any], names: Mapping[str, list[str]]) -> dict[str, Any]:
  """Class numbers become their names. A hidden label, which is -1, becomes None."""

  def name(value: Any, known: list[str]) -> Any:
    if isinstance(value, list):
      return [name(item, known) for item in value]
    return known[value] if value in range(len(known)) else None if value == -1 else value

  return {key: name(value, names[key]) if key in names else value for key, value in record.items()}


def _nested(record: dict[str, Any]) -> dict[str, Any]:
  nested: dict[str, Any] = {}
  for key, value in record.items():
    outer, slash, inner = key.partition("/")
    nested[outer] = {**nested.get(outer, {}), inner: value} if slash else value
  return nested


def _read_tfds(source: str) -> Table:
  dataset = tfds.open_dataset(source)
  records = [
    located(_nested(_with_names(record, dataset.label_names)), f"{source}, record {number}")
    for number, record in enumerate(dataset.records(), 1)
  ]
  return Table(source, "TFDS", records)


def _read_parquet(source: str) -> Table:
  import pyarrow.parquet

  try:
    table = pyarrow.parquet.read_table(source)
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
  except (OSError, ValueError, pyarrow.ArrowException) as error:
    raise Error(f"{source} cannot be read as Parquet ({error}). Copy it again.") from None
  features = about.get("info", {}).get("features", {})
  names = {
    key: found
    for key, feature in features.items()
    if isinstance(feature, dict) and isinstance(inner := feature.get("feature", feature), dict)
    if (found := inner.get("names"))
  }
  records = [
    located(_with_names(row, names), f"{source}, row {number}")
    for number, row in enumerate(table.to_pylist(), 1)
  ]
  return Table(source, "Parquet", records)


def read_text(path: PathLike, options: Options) -> str:
  text = "\n".join(text_files.read_lines(path, options.encoding))
  if not text.strip():
    raise Error(f"{path} is empty. Give a file of examples.")
  fenced = _FENCED.fullmatch(text)
  return f"\n{fenced[1]}" if fenced else text  # The lines keep their numbers.


def open_source(path: PathLike, options: Options) -> Table | str:
  """The records of a format that names its fields, or else the text, whose meaning varies."""
  source = os.fspath(path)
  if tfds.is_tfds(source):
    return _read_tfds(source)
  if not Path(source).exists():
    raise Error(f"{source} does not exist. Check the path; a TFDS set is written tfds://NAME.")
  if hallmarks := releases.read_hallmarks(Path(source)):
    return hallmarks
  if Path(source).is_dir():
    raise Error(f"{source} is a folder. Give one of the files in it.")
  if options.format == "parquet" or (options.format is None and text_files.is_parquet(source)):
    return _read_parquet(source)
  text = read_text(source, options)
  if options.format == "json" or (options.format is None and looks_like_json(text)):
    table = read_json(text, source)
    if releases.holds_only_labels(table):
      texts = releases.texts_beside(Path(source))
      return releases.joined(table, read_json(read_text(texts, options), str(texts)))
    return table
  return text


def require_records(table: Table) -> Table:
  if not table.records:
    raise Error(f"{table.source} holds no examples. Give a file that does.")
  return table


def read_table(path: PathLike, options: Options) -> Table:
  found = open_source(path, options)
  return require_records(
    found if isinstance(found, Table) else read_delimited(found, os.fspath(path), options)
  )


def table_of(items: Iterable[Any], source: str = "The input") -> Table:
  """Records from Python: each a text, a pair of texts, or a mapping such as a file would hold."""
  records = []
  for number, item in enumerate(items, 1):
    if isinstance(item, str):
      item = {"text": item}
    elif isinstance(item, tuple | list) and len(item) == 2:
      item = dict(zip(("text", "text_pair"), item, strict=True))
    record = located(item, f"{source}, record {number}")
    if not isinstance(record, Record):
      raise Error(f"{source}, record {number}: found {shown(item)}. Give a text, a pair or a dict.")
    records.append(record)
  return Table(source, "", records)
