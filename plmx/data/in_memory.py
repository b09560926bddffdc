"""Data that a program holds. It is written to the cache, and from there read like any file."""

import glob
import hashlib
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plmx import files
from plmx.errors import Error

KEYS = ("data.path", "data.eval_path", "data.test_path")
_LOOKED_AT = 100
_LIKE_A_PATH = re.compile(r"[!-~]*(/[!-~]*|\.[a-z]\w*)")


def _are_paths(items: list | tuple) -> bool:
  """If all look like paths, or many exist. So a mistyped one is reported, and not trained on."""
  names = items[:_LOOKED_AT]
  if any(isinstance(name, os.PathLike) for name in names):
    return True
  if not all(isinstance(name, str) for name in names):
    return False
  if all(map(_LIKE_A_PATH.fullmatch, names)):
    return True
  # Among texts, one may well be the name of a file.
  return 2 * sum(bool(glob.glob(os.path.expanduser(name))) for name in names) >= len(names)


def is_in_memory(value: Any) -> bool:
  if isinstance(value, list | tuple):
    return not _are_paths(value)
  return not isinstance(value, str | os.PathLike | None)


def _write(data: Any, folder: Path) -> Path:
  import pyarrow
  import pyarrow.parquet

  if isinstance(data, list | tuple):
    with open(path := folder / "data.jsonl", "w", encoding="utf-8") as file:
      for number, item in enumerate(data):
        if not isinstance(item, str | Mapping):
          raise TypeError(f"item {number} is {item!r:.40}, which is neither a text nor a record")
        print(files.to_json({"text": item} if isinstance(item, str) else dict(item)), file=file)
    return path
  if hasattr(data, "iloc"):  # pandas, whose index is no column.
    table = pyarrow.Table.from_pandas(data, preserve_index=False).replace_schema_metadata()
  elif hasattr(data, "with_format"):  # datasets, whose schema has the names of the classes.
    table = data.with_format("arrow")[:].replace_schema_metadata(
      data.features.arrow_schema.metadata
    )
  else:
    table = pyarrow.table(data)
  pyarrow.parquet.write_table(table, path := folder / "data.parquet")
  return path


def stored(key: str, data: Any) -> str:
  """The path of a file that holds `data`, and is named after its content."""
  cache = files.cache_folder("in_memory")
  with tempfile.TemporaryDirectory(dir=cache) as folder:
    try:
      path = _write(data, Path(folder))
    except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
      raise Error(
        f"{key} holds a {type(data).__name__} that cannot be read ({error}). Give a path, a list "
        "of texts or of dictionaries, a data frame, or one split of a datasets.Dataset."
      ) from None
    with open(path, "rb") as file:
      digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    return str(path.replace(cache / f"{digest}{path.suffix}"))
