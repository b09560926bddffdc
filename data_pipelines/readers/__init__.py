"""Finds the files that the inputs name, chooses a reader for each by its content, and reads."""

import collections
import functools
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from plmx import log
from plmx.data import tables
from plmx.data.tables import binary, columns, delimited, grid
from plmx.data.tables.records import Dropped, Options, TableStream, listed
from plmx.data.tables.values import plain
from plmx.data.text_files import DamagedFile, Source, file_and_sheet, is_pipe
from plmx.data_pipelines import blocks, parts
from plmx.data_pipelines.blocks import Block
from plmx.data_pipelines.documents import Document
from plmx.data_pipelines.readers import (
  fields,
  jats,
  mediawiki,
  plain_text,
  pubmed,
  wikiextractor,
  xml_records,
)
from plmx.errors import Error, suggestion
from plmx.files import PathLike

_FILES_LOOKED_AT, _ROWS_LOOKED_AT = 50, 100
# What is published beside data: PubMed's folders hold a checksum for each file, and a README.
_NOT_DATA = re.compile(
  r"(README|LICEN[CS]E)(\.\w+)?|.*\.(md5|sha1|sha256)|_SUCCESS|Thumbs\.db|~\$.*|report\.html"
)
# Each of these marks a folder that plmx wrote: a run, a model, a corpus or a vocabulary.
_OUTPUTS = (".owner", "tokenizer.json", "tokens.npy", "vectors.npy", "anchors.json", "result.json")


def _is_output(folder: Path) -> bool:
  return any((folder / name).is_file() for name in _OUTPUTS)


def _inside(path: Path, left_out: list[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
  if (path / "dataset_dict.json").is_file() and (path / "train").is_dir():
    left_out += [split for split in path.iterdir() if split.is_dir() and split.name != "train"]
    yield path / "train"
  elif path.is_file() or binary.is_dataset(path):
    yield path
  elif path.is_dir() and path.resolve() not in above:  # Links may lead in a circle.
    for entry in (entry for entry in path.iterdir() if not entry.name.startswith(".")):
      if _NOT_DATA.fullmatch(entry.name) or _is_output(entry):
        left_out.append(entry)
      else:
        yield from _inside(entry, left_out, (*above, path.resolve()))


def _matches(name: str, left_out: list[Path]) -> Iterator[Path]:
  if os.path.exists(name):
    yield from _inside(Path(name), left_out)
    return
  if not (matches := glob.glob(name, recursive=True)):
    raise Error(f"{name} does not exist. Give a file, a folder, a glob or a prepared corpus.")
  for match in map(Path, matches):
    by_pattern = [p for p in (match, *match.parents) if not Path(name).is_relative_to(p)]
    if any(map(_is_output, by_pattern)):
      left_out.append(match)
    else:
      yield from _inside(match, left_out)


def find_files(inputs: Sequence[PathLike]) -> list[str]:
  """The files, pipes and data sets that these name: sorted, once each, hidden ones left out."""
  found, left_out = dict[str, str](), list[Path]()
  for name in map(os.path.expanduser, inputs):
    if is_pipe(name) or binary.is_dataset(name) or file_and_sheet(name)[1]:
      found[name] = name
      continue
    if not (paths := sorted(_matches(name, left_out))):
      raise Error(f"{name} holds no files. Point at your text.")
    for path in paths:
      found.setdefault(str(path.resolve()), str(path))
  if left_out:
    log.info(
      f"Leaving out {len(left_out)} README, licence, checksum, held-out split or output of plmx, "
      f"such as {min(left_out)}."
    )
  return list(found.values())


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


def _drop(dropped: Dropped, _: Source) -> Iterator[Block]:
  yield blocks.holding([dropped])


def _dropping(words: str, dropped: Dropped) -> _Reader:
  return _Reader(words, functools.partial(_drop, dropped))


def _table_reader(stream: TableStream, options: Options) -> _Reader:
  table = stream.start(_ROWS_LOOKED_AT)
  keys = fields.find_keys(table, options)
  form = table.form if table.form[:1].isupper() else f"a table ({table.form})"
  words = f"{form}, with the text in {keys['text']}"
  if unused := columns.unused(table, keys.values()):
    words += f" (unused: {listed(unused)})"
  return _Reader(words, functools.partial(fields.read, options=options, keys=keys))


def _has_header(head: str, options: Options) -> bool:
  """Whether a file whose name does not say that it is a table starts like one."""
  top = head[:10_000].split("\n")[: grid.MOST_TITLES]
  names = {plain(str(name)) for name in options.text_columns or columns.TEXT_NAMES}
  rows = (re.split(r"\t|[,;|](?! )", line) for line in top)
  return any(len(cells) > 1 and names & set(map(plain, cells)) for cells in rows)


def _choose_reader(source: Source, documents: str, options: Options) -> _Reader:
  if stream := binary.read(source, options, None):
    return _table_reader(stream, options)
  head, is_whole = source.head()
  if is_whole and not head.strip():
    return _dropping("empty", Dropped("empty_files"))
  root = xml_records.root_of(head)
  if root in _XML_READERS and (root != "article" or "<front" in head):
    return _XML_READERS[root]
  if wikiextractor.OPENING.match(head):
    return _Reader("WikiExtractor's output", wikiextractor.read)
  if documents != "auto" and not (re.match(r'\s*\{\s*"', head) or _has_header(head, options)):
    return _PLAIN_READERS[documents]
  if stream := tables.open_structured(source, options):
    return _table_reader(stream, options)
  is_a_table = delimited.TABLE_NAME.search(source.path) or options.header is not None
  if is_a_table or _has_header(head, options):
    stream = delimited.read(source, options)
    if is_a_table or stream.named:
      return _table_reader(stream, options)
  if re.match(r"\s*<(\?xml|!DOCTYPE|html)", head, re.I) or (root and ".xml" in source.path.lower()):
    raise DamagedFile(
      f"{source.path} is XML or HTML (<{root}>), but not MediaWiki, PubMed or JATS. Convert it to "
      "JSON Lines. To read it as plain text, choose what a document is with --documents."
    )
  return _PLAIN_READERS[plain_text.layout_within(head) if documents == "auto" else documents]


def _size(source: Source) -> int:
  return sum(path.stat().st_size for path in binary.files_of(source.file) if path.exists())


class RawInputs:
  """Files, pipes, folders, globs and `tfds://` addresses, with `plmx prepare`'s options."""

  def __init__(
    self,
    inputs: Sequence[PathLike],
    *,
    documents: str = "auto",
    text_column: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    skip_bad: bool = False,
  ) -> None:
    if documents not in (choices := ("auto", "file", "block", "line")):
      raise Error(f"A document cannot be a {documents!r}. {suggestion(documents, choices)}")
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    self.name, self.skip_bad = ", ".join(map(str, inputs)), skip_bad
    texts = [text_column] if text_column else None
    options = Options(header=header, text_columns=texts, num_texts=1, labelled=False)
    self._readers: dict[Source, _Reader] = {}
    for source in (Source(path, encoding) for path in find_files(inputs)):
      try:
        self._readers[source] = _choose_reader(source, documents, options)
      except DamagedFile as fault:
        self.check([str(fault)])
        self._readers[source] = _dropping("unreadable", Dropped("damaged_files", str(fault)))
    if documents == "auto":
      self._choose_whole_files()
    for words, count in collections.Counter(r.words for r in self._readers.values()).items():
      log.info(f"Reading {count:,} {'file' if count == 1 else 'files'} as {words}.")
    self.files = [parts.File(s, r.read, _size(s), s.is_packed) for s, r in self._readers.items()]
    self.total_bytes = sum(file.size for file in self.files)

  def _choose_whole_files(self) -> None:
    plain = [s for s, reader in self._readers.items() if reader in _PLAIN_READERS.values()]
    some = plain[:: len(plain) // _FILES_LOOKED_AT + 1]
    heads = (source.head() for source in some)
    if plain_text.each_is_a_document(heads, len(plain)):
      self._readers |= dict.fromkeys(plain, _PLAIN_READERS["file"])

  def documents(self, dropped: collections.Counter[str]) -> Iterator[Document]:
    """Read in this process. What is left out is counted in `dropped`, by its reason."""
    for block in self.blocks():
      for record in block.records():
        if isinstance(record, Dropped):
          self.check([record.fault] if record.fault else [])
          dropped[record.reason] += 1
        else:
          yield record

  def check(self, faults: Sequence[str]) -> None:
    """Stops at the first fault, unless they are to be skipped."""
    if faults and not self.skip_bad:
      raise Error(f"{faults[0]} `plmx prepare --skip_bad` leaves out what cannot be read.")

  def blocks(self) -> Iterator[Block]:
    return parts.Part(self.files).blocks()
