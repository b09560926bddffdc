"""Chooses a reader for each input by its content, and streams the blocks of them all."""

import collections
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from plmx import log
from plmx.data.text_files import DamagedFile, is_parquet
from plmx.data.tfds import is_tfds, open_dataset
from plmx.data_pipelines import (
  blocks,
  jats,
  jsonl,
  mediawiki,
  parquet,
  plain_text,
  pubmed,
  sources,
  tables,
  tfds,
  wikiextractor,
  xml_records,
)
from plmx.data_pipelines.blocks import Block, Source
from plmx.data_pipelines.documents import Dropped
from plmx.errors import Error, suggestion
from plmx.files import PathLike

_FILES_LOOKED_AT = 50
_AS_TEXT = "To read it as plain text, choose what a document is with --documents."


class _Reader(NamedTuple):
  words: str
  read: Callable[[Source], Iterator[Block]]


_XML_READERS = {
  "mediawiki": _Reader("a MediaWiki dump", mediawiki.read),
  **dict.fromkeys(pubmed.RECORD_TAGS, _Reader("PubMed XML", pubmed.read)),
  **dict.fromkeys(jats.ROOTS, _Reader("JATS articles", jats.read)),
}
_PLAIN_READERS = {
  layout: _Reader(words, functools.partial(plain_text.read, layout=layout))
  for layout, words in plain_text.WORDS.items()
}


def _choose_reader(source: Source, documents: str, text_column: str) -> _Reader:
  def by_column(words: str, read: Callable[..., Iterator[Block]]) -> _Reader:
    return _Reader(words, functools.partial(read, text_column=text_column))

  if is_parquet(source.path):
    return by_column("Parquet", parquet.read)
  (head, is_whole), suffixes = source.head(), {suffix.lower() for suffix in source.path.suffixes}
  if is_whole and not head.strip():
    return _Reader("empty", lambda _: iter([blocks.holding([Dropped("empty_files")])]))
  root = xml_records.root_of(head)
  if root in _XML_READERS and (root != "article" or "<front" in head):
    return _XML_READERS[root]
  if wikiextractor.OPENING.match(head):
    return _Reader("WikiExtractor's output", wikiextractor.read)
  if documents == "auto" and re.match(r'\s*\[\s*(\{\s*)?"', head):
    raise DamagedFile(f"{source.path} is one JSON array. Save it as JSON Lines. {_AS_TEXT}")
  if suffixes & {".jsonl", ".ndjson"} or re.match(r'\s*\{\s*"', head):
    return by_column("JSON Lines", jsonl.read)
  is_table = bool(suffixes & {".csv", ".tsv"}) and documents == "auto"
  if is_table or tables.find_header(head, text_column, is_table=False):
    return by_column("a table", tables.read)
  if documents != "auto":
    return _PLAIN_READERS[documents]
  if re.match(r"\s*<(\?xml|!DOCTYPE|html)", head, re.I) or (root and ".xml" in suffixes):
    raise DamagedFile(
      f"{source.path} is XML or HTML (<{root}>), but not MediaWiki, PubMed or JATS. Convert it to "
      f"JSON Lines. {_AS_TEXT}"
    )
  return _PLAIN_READERS[plain_text.layout_within(head)]


def _failing(fault: DamagedFile) -> _Reader:
  def read(_: Source) -> Iterator[Block]:
    raise fault

  return _Reader("unreadable", read)


def _size(path: Path) -> int:
  return path.stat().st_size if path.exists() else 0


def input_files(inputs: Sequence[PathLike]) -> dict[Path, Callable[..., Iterator[Block]] | None]:
  """Every file in order. One that is part of a TFDS data set comes with its reader."""
  found: dict[Path, Callable[..., Iterator[Block]] | None] = {}
  for are_datasets, names in itertools.groupby(inputs, is_tfds):
    if not are_datasets:
      found |= dict.fromkeys(sources.find_files(list(names)))
      continue
    for dataset in map(open_dataset, names):
      for path, count in dataset.files_of():
        found[path] = functools.partial(tfds.read, dataset=dataset, count=count)
  return found


class Inputs:
  """Files, folders, globs and `tfds://` addresses. The options are those of `plmx prepare`."""

  def __init__(
    self,
    inputs: Sequence[PathLike],
    *,
    documents: str = "auto",
    text_column: str = "text",
    encoding: str | None = None,
    skip_bad: bool = False,
  ) -> None:
    if documents not in (choices := ("auto", "file", "block", "line")):
      raise Error(f"A document cannot be a {documents!r}. {suggestion(documents, choices)}")
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    self.name, self.skip_bad = ", ".join(map(str, inputs)), skip_bad
    self._encoding = encoding
    self._readers: dict[Path, _Reader] = {}
    for path, read in input_files(inputs).items():
      try:
        self._readers[path] = (
          _Reader("TFDS records", functools.partial(read, text_column=text_column))
          if read
          else _choose_reader(Source(path, encoding), documents, text_column)
        )
      except DamagedFile as fault:
        self.check([str(fault)])
        self._readers[path] = _failing(fault)
    if documents == "auto":
      self._choose_whole_files()
    for words, count in collections.Counter(r.words for r in self._readers.values()).items():
      log.info(f"Reading {count:,} file{'s' * (count > 1)} as {words}.")
    self.total_bytes, self.bytes_read = sum(map(_size, self._readers)), 0

  def _choose_whole_files(self) -> None:
    plain = [path for path, reader in self._readers.items() if reader in _PLAIN_READERS.values()]
    some = plain[:: len(plain) // _FILES_LOOKED_AT + 1]
    heads = (Source(path, self._encoding).head() for path in some)
    if plain_text.each_is_a_document(heads, len(plain)):
      self._readers |= dict.fromkeys(plain, _PLAIN_READERS["file"])

  def check(self, faults: Sequence[str]) -> None:
    """Stops at the first fault, unless they are to be skipped."""
    if faults and not self.skip_bad:
      raise Error(f"{faults[0]} `plmx prepare --skip_bad` leaves out what cannot be read.")

  def blocks(self) -> Iterator[Block]:
    done = 0
    for path, reader in self._readers.items():
      source = Source(path, self._encoding)
      try:
        for block in reader.read(source):
          self.bytes_read = done + source.position
          yield block
      except DamagedFile as fault:
        yield blocks.holding([Dropped("damaged_files", str(fault))])
      self.bytes_read = done = done + _size(path)
