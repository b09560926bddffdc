"""A folder's checksums.json. Orbax restores a flipped bit without a word, so plmx checks first."""

import json
from pathlib import Path

from plmx import files, storage
from plmx.storage import Digest

FORMAT, FORMAT_VERSION = "checksums", 1
NAME = "checksums.json"


def _digests(folder: files.PathLike, prefix: str = "") -> dict[str, Digest]:
  if storage.is_remote(folder):
    found = storage.listing(str(folder))
  else:
    paths = filter(Path.is_file, Path(folder, prefix).rglob("*"))
    found = {path.relative_to(folder).as_posix(): storage.digest(path) for path in paths}
  return {name: found[name] for name in sorted(found) if name != NAME}


def seal(folder: files.PathLike, prefix: str = "") -> None:
  """Records every file that `folder`, or its part `prefix`, now holds."""
  record = {"format": FORMAT, "format_version": FORMAT_VERSION, "files": _digests(folder, prefix)}
  if storage.is_remote(folder):
    storage.write(f"{folder}/{NAME}", files.to_json(record).encode())
  else:
    files.write_text(Path(folder, NAME), files.to_json(record))


def damage(folder: files.PathLike, prefix: str = "") -> str | None:
  """What is wrong with a sealed folder, or with its part `prefix`. None if nothing is."""
  if storage.is_remote(folder):
    text = storage.read(f"{folder}/{NAME}")
  else:
    text = Path(folder, NAME).read_bytes() if Path(folder, NAME).exists() else None
  if text is None:
    return f"{NAME} is missing"
  try:
    record = json.loads(text)
    if (record["format"], record["format_version"]) != (FORMAT, FORMAT_VERSION):
      return f"{NAME} is damaged, or from a newer plmx"
    expected = {name: Digest(*values) for name, values in record["files"].items()}
  except (ValueError, KeyError, TypeError, AttributeError):
    return f"{NAME} cannot be read"
  found = _digests(folder, prefix)
  for name, wanted in expected.items():
    if not name.startswith(prefix):
      continue
    if name not in found:
      return f"{name} is missing"
    if found[name].size != wanted.size:
      return f"{name} has {found[name].size:,} bytes instead of {wanted.size:,}"
    if found[name] != wanted:
      return f"{name} does not match its checksum"
  return None
