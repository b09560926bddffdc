"""Keeps what `prepare` gives under a hash of all that it depends on.

An entry is one .npz file: arrays, and JSON that can name only the classes listed here.
"""

import dataclasses
import hashlib
import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tokenizers

import plmx
from plmx import files, log, plugins
from plmx.config.defaults import Config
from plmx.config.flat import flatten, to_plain
from plmx.data.knowledge.linker import Link
from plmx.data.layout import Layout, Slot, Spans
from plmx.data.task_files import Example, releases, splits
from plmx.data.task_rows import Pieces, TaskRows
from plmx.data.text_files import is_pipe
from plmx.data.tokenizers import Conventions, Tokenizer
from plmx.errors import Error
from plmx.models.heads import Head
from plmx.tasks.finetuning.preparation import Encoded, Prepared, Start, prepare

_CLASSES = (Conventions, Encoded, Example, Head, Layout, Link, Pieces, Slot, Spans, TaskRows)
_LIBRARIES = ("numpy", "pyarrow", "python-calamine", "regex", "sentencepiece", "tokenizers")
_RECORD = "record"


def _classes() -> dict[str, type]:
  found: list[type] = list(_CLASSES)
  for each in found:
    found += each.__subclasses__()
  return {f"{each.__module__}.{each.__name__}": each for each in found}


def _as_arrays(value: Any) -> dict[str, Any]:
  """Raises TypeError for a value that would not come back as it is."""
  arrays: dict[str, np.ndarray] = {}
  names = {each: name for name, each in _classes().items()}

  def plain(x: Any) -> Any:
    kind = type(x)
    if x is None or kind in (str, int, float, bool):
      return x
    if kind is list:
      return list(map(plain, x))
    if kind is tuple:
      return {"tuple": plain(list(x))}
    if kind is dict:
      return {"dict": [[plain(key), plain(item)] for key, item in x.items()]}
    if kind is np.ndarray and not x.dtype.hasobject:
      arrays[name := str(len(arrays))] = x
      return {"array": name}
    if kind not in names:
      raise TypeError(f"they hold a {kind.__name__}")
    if isinstance(x, tuple):
      return {names[kind]: plain(list(x))}
    fields = [f.name for f in dataclasses.fields(x) if getattr(x, f.name) is not f.default]
    return {names[kind]: [[name, plain(getattr(x, name))] for name in fields]}

  record = np.frombuffer(json.dumps(plain(value)).encode(), np.uint8)
  return arrays | {_RECORD: record}


def _read(path: Path) -> Any:
  """The archive has a checksum for each array."""
  classes = _classes()

  def restored(tagged: dict[str, Any]) -> Any:
    ((tag, parts),) = tagged.items()
    if tag == "array":
      return arrays[parts]
    if tag in ("tuple", "dict"):
      return tuple(parts) if tag == "tuple" else dict(parts)
    return classes[tag](*parts) if issubclass(classes[tag], tuple) else classes[tag](**dict(parts))

  with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
    return json.loads(arrays[_RECORD].tobytes(), object_hook=restored)


def _code() -> list[str]:
  """By its text, since a checkout changes under one version number."""
  from plmx import data_pipelines

  folders = Path(plmx.__file__).parent, Path(data_pipelines.__file__).parent
  sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
  digests = [digest for *_, digest in files.contents(sources)]
  return [*digests, sys.version, *map(importlib.metadata.version, _LIBRARIES)]


def _files_of(config: Config) -> list[Any] | None:
  """None where a hash cannot tell: for the user's own kind, the built-in sample, or a pipe."""
  data = config.data
  if plugins.is_custom(config.task.kind) or data.path is None:
    return None
  sources = splits.find_sources(data.path, data.eval_path, data.test_path)
  if any(map(is_pipe, filter(None, sources))):
    return None
  paths = [path for source in filter(None, sources) for path in releases.files_read(source)]
  return [sources, *files.contents(filter(Path.is_file, paths))]


def _settings(config: Config) -> dict[str, Any]:
  values = flatten(to_plain(config))
  return {key: values[key] for key in values if key.startswith(("data.", "task.", "model."))}


def _key(contents: list[Any], settings: dict[str, Any], start: Start) -> str:
  tokenizer = start.tokenizer and (start.tokenizer.backend.to_str(), start.tokenizer.conventions)
  identity = _code(), contents, settings, tokenizer, start.head, start.links_entities
  return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _store(path: Path, made: Prepared, filled: dict[str, Any], said: list[log.Message]) -> None:
  """`filled` has the settings that followed from the data."""
  plain, kind, *encoded = made
  tokenizer = plain.backend.to_str(), plain.source, plain.conventions
  arrays = _as_arrays([tokenizer, kind.head, encoded, filled, said])
  with files.new_file(path) as draft, open(draft, "wb") as file:
    np.savez(file, **arrays)


def _load(path: Path, config: Config, start: Start) -> Prepared | None:
  try:
    (backend, *about), head, encoded, filled, messages = _read(path)
  except Exception:  # It is absent, or damaged in any of many ways.
    path.unlink(missing_ok=True)
    return None
  log.info(f"The examples were prepared before, and come from {path}.")
  config.update_from_flattened_dict(filled)
  plain = start.tokenizer or Tokenizer(tokenizers.Tokenizer.from_str(backend), *about)
  with log.recorded() as said:
    kind = start.kind(start.kind.extended(config, plain), head)
  log.repeat(message for message in messages if message not in said)
  return Prepared(plain, kind, *encoded)


def prepared(config: Config, start: Start) -> Prepared:
  """The same as `prepare`, with the same messages and the same changes to `config`."""
  if not (contents := _files_of(config)):
    return prepare(config, start)
  given = _settings(config)
  path = files.cache_folder("tasks") / f"{_key(contents, given, start)}.npz"
  with filelock.FileLock(path.with_suffix(".lock")):  # One of a host's processes does the work.
    if found := _load(path, config, start):
      return found
    with log.recorded() as messages:
      made = prepare(config, start)
    filled = {key: value for key, value in _settings(config).items() if value != given[key]}
    if _files_of(config) == contents:  # None changed while it was read.
      try:
        _store(path, made, filled, messages)
      except (Error, TypeError) as error:
        log.info(f"The examples are not cached: {error}")
  return made
