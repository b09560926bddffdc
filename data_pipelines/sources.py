"""Finds the files that the inputs name."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from plmx import log
from plmx.errors import Error
from plmx.files import PathLike

# What is published beside data: PubMed's folders hold a checksum for each file, and a README.
_NOT_DATA = re.compile(r"(README|LICEN[CS]E)(\.\w+)?|.*\.(md5|sha1|sha256)|_SUCCESS|Thumbs\.db")


def _inside(folder: str) -> list[str]:
  paths = glob.glob(f"{glob.escape(folder)}/**", recursive=True)
  if beside := {path for path in paths if _NOT_DATA.fullmatch(os.path.basename(path))}:
    log.info(f"Leaving out {len(beside)} README, licence or checksum files, such as {min(beside)}.")
  return [path for path in paths if path not in beside]


def find_files(inputs: Sequence[PathLike]) -> list[Path]:
  """The files that these files, folders and globs name: sorted, once each, hidden ones left out."""
  found: dict[Path, Path] = {}
  for name in (os.path.expanduser(item) for item in inputs):
    matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
    if not matches:
      raise Error(f"{name} does not exist. Give a file, a folder, a glob or a prepared corpus.")
    groups = (_inside(match) if os.path.isdir(match) else [match] for match in matches)
    paths = sorted(Path(path) for group in groups for path in group if os.path.isfile(path))
    if not paths:
      raise Error(f"{name} holds no files. Point at your text.")
    for path in paths:
      found.setdefault(path.resolve(), path)
  return list(found.values())
