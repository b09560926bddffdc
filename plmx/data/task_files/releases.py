"""Two public sets that were released as several files: Hallmarks of Cancer and PubMedQA."""

import lzma
import re
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from plmx.data import tables, tfds
from plmx.data.tables.records import Options, Record, Table
from plmx.data.text_files import Source, file_and_sheet
from plmx.errors import Error
from plmx.files import PathLike

_PUBMEDQA_TEXTS = "ori_pqal.json*"
_FOLDERS = ("text", "labels")


def is_hallmarks_folder(path: Path) -> bool:
  return all((path / name).is_dir() for name in _FOLDERS)


def _members(path: Path) -> dict[tuple[str, str], bytes]:
  """The files by (folder, name), from a folder or an archive. Nothing is unpacked to disk."""
  if path.is_dir():
    found = (file for name in _FOLDERS for file in (path / name).glob("*.txt"))
    return {(file.parent.name, file.name): file.read_bytes() for file in found}
  members = {}
  try:
    with tarfile.open(path) as archive:
      for member in archive:
        name = PurePosixPath(member.name)
        is_wanted = name.parent.name in _FOLDERS and name.suffix == ".txt" and member.isfile()
        if is_wanted and (file := archive.extractfile(member)):
          members[name.parent.name, name.name] = file.read()
  except (tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error) as error:
    if members:  # Otherwise it is no archive, or the reader of text says what is wrong with it.
      raise Error(f"{path} is cut short or damaged ({error}). Copy it again.") from None
  return members


def _read_hallmarks(path: Path) -> Table | None:
  """An abstract a record, with the top-level hallmarks of all its sentences, as BLURB has it."""
  if not (members := _members(path)):
    return None
  records: list[Record] = []
  for name in sorted({name for _, name in members}):
    try:
      text, marks = (members[folder, name].decode("utf-8-sig") for folder in _FOLDERS)
    except KeyError as error:
      raise Error(f"{path} lacks {'/'.join(error.args[0])}. Add it, or remove its twin.") from None
    except UnicodeDecodeError:
      raise Error(f"{path}: {name} is not UTF-8. Save it as UTF-8.") from None
    labels = {mark.partition("--")[0].strip() for mark in re.split("<|AND", marks)} - {"", "NULL"}
    fields = {"id": Path(name).stem, "text": " ".join(text.split()), "labels": sorted(labels)}
    records.append(Record(fields, f"{path}, {name}, record", len(records) + 1))
  return Table(str(path), "Hallmarks of Cancer's text/ and labels/", records)


def _with_texts(labels: Record, source: Source, options: Options) -> Table:
  """PubMedQA's test file is one object from PubMed ids to labels."""
  if not (path := min(Path(source.file).parent.glob(_PUBMEDQA_TEXTS), default=None)):
    raise Error(f"{source.path} holds labels by id, but no text. Put ori_pqal.json beside it.")
  by_id = {record.find("id"): record for record in tables.read_table(path, options).records}
  records = []
  for number, (key, label) in enumerate(labels.items(), 1):
    if key not in by_id:
      raise Error(f"{source.path} labels the id {key}, which {path} lacks. Remove it.")
    records.append(Record(by_id[key] | {"final_decision": label}, f"{source.path}, record", number))
  return Table(source.path, f"JSON labels, with the texts of {path}", records)


def files_read(source: str) -> list[Path]:
  """All that `read_table` may open. A dataset's folder has the names of its labels too."""
  path = (
    tfds.open_dataset(source).folder if tfds.is_tfds(source) else Path(file_and_sheet(source)[0])
  )
  if path.is_dir():
    return sorted(path.rglob("*"))
  return [path, *sorted(path.parent.glob(_PUBMEDQA_TEXTS))]


def read_table(path: PathLike, options: Options) -> Table:
  """Any table, or one of these two sets."""
  source = Source(path, options.encoding)
  if hallmarks := _read_hallmarks(Path(source.file)):
    return hallmarks
  table = tables.open_table(source, options).whole()
  first, *others = table.records
  if table.form == "JSON" and first and not others and all(map(str.isdecimal, first)):
    return _with_texts(first, source, options)
  return table
