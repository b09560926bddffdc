"""Words with a tag each, from a row for each sentence or for each word. Raw text too."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from plmx.data import tables
from plmx.data.tables import columns, delimited
from plmx.data.tables.records import Options, Record, Table
from plmx.data.tables.values import as_list, is_missing, separator_of, tidy
from plmx.data.tagging import Span
from plmx.data.task_files import Example, aside, conll, units
from plmx.data.text_files import Source
from plmx.errors import Error
from plmx.files import PathLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sentence(Example):
  text: str  # Its words with a space between them, as the model reads them.
  words: tuple[Span, ...]
  tags: tuple[str, ...] | None = None
  lines: Sequence[int] = aside(())
  is_raw: bool = False  # Whether plmx found the words, not the file.
  # If so, the text as it was given, and where they are in that.
  given: tuple[str, Sequence[Span]] | None = aside(None)

  @property
  def inputs(self) -> tuple[str, ...]:
    return (self.text,)

  def place_of(self, word: int) -> str:
    """Where one word stands in its file."""
    if not self.lines:
      return f"{self.place}, word {word + 1}"
    return f"{self.place.rpartition(' ')[0]} {self.lines[word]}"


def _from_words(words: Sequence[str], **fields: Any) -> Sentence:
  words, offsets, at = list(map(tidy, words)), [], 0
  for word in words:
    offsets.append((at, at + len(word)))
    at += len(word) + 1
  return Sentence(text=" ".join(words), words=tuple(offsets), **fields)


def _from_texts(table: Table, options: Options, words: str | None) -> Iterator[Sentence]:
  key = words or columns.text_columns(table, dataclasses.replace(options, num_texts=1))[0]
  columns.announce(table, f"{len(table.records):,} texts", "", [key], is_chosen=words)
  kind = "spaces" if key == table.columns.key(*conll.WORDS) else options.units  # Cut already.
  for record in table.records:
    spans = units.cut(text := record.text(key), kind, record.place)
    found = [text[start:end] for start, end in spans]
    yield _from_words(found, is_raw=True, given=(text, spans), **table.origin(record))


def _by_sentence(table: Table, key: str | None) -> Iterator[list[Record]]:
  """A sentence ends where its id changes or, if there are no ids, at an empty row."""
  start, current = 0, table.records[0].get(key or "")
  for n, (before, record) in enumerate(itertools.pairwise(table.records), 1):
    value = record.get(key or "")
    if not is_missing(value) and value != current if key else record.line > before.line + 1:
      yield table.records[start:n]
      start, current = n, value
  yield table.records[start:]


def _are_single(cells: Sequence[Any]) -> bool:
  """Whether nearly all hold one word or tag, and no list of them."""
  found = [x for x in cells if x is not None and not re.search(r"\S[\s\x02,|]|\[.*\]", str(x))]
  return len(found) > 0.9 * len(cells)


def _cells(rows: Sequence[Record], key: str, marks: str | None) -> list[str]:
  """A sentence's words or tags. `marks` are between them, unless each has a row."""
  if not marks:
    return [record.text(key) for record in rows]
  return [rows[0].as_text(item, key) for item in as_list(rows[0].need(key), rows[0].place, marks)]


def from_table(table: Table, options: Options, is_conll: bool = False) -> list[Sentence]:
  given, sentence = columns.given_texts(table, options), table.columns.key(*conll.SENTENCE_IDS)
  words, tags = given[0] if given else table.columns.key(*conll.WORDS), None
  if is_conll and not table.named:
    tags = columns.named_label(table, options, ()) if options.labelled else None
    sentence, words, tags = conll.guess_columns(table, words, tags, options.labelled)
  tags = tags or columns.needed_label(table, options, conll.TAGS, "tags")
  keys = [words or "", tags] if tags else [table.columns.key(*conll.WORDS) or ""]
  is_by_word = is_conll or all(_are_single(table.sample(key)) for key in keys)
  if not (tags or is_by_word or (words and isinstance(table.records[0].nested(words), list))):
    return list(_from_texts(table, options, words))
  words = words or table.columns.key("text", "text_a", "sentence") or conll.WORDS[0]
  marks = None if is_by_word else separator_of(table.sample(tags or ""), " \t\n\xa0")
  sentences = []
  for rows in _by_sentence(table, sentence) if is_by_word else ([x] for x in table.records):
    found, origin = _cells(rows, words, marks), table.origin(rows[0])
    named = tuple(map(_tag_name, _cells(rows, tags, marks))) if tags else None
    if named is not None and len(named) != len(found):
      raise Error(f"{rows[0].place}: {len(found)} words but {len(named)} tags. Give one for each.")
    if is_by_word:
      origin["lines"] = [row.line for row in rows]
      origin["id"] = None if is_conll else rows[0].get(sentence or "")
    sentences.append(_from_words(found, tags=named, **origin))
  details = f"words from column {words}" + (f", tags from column {tags}" if tags else "")
  columns.announce(table, f"{len(sentences):,} sentences", details, [words, tags, sentence], True)
  return sentences


def _tag_name(tag: str) -> str:
  return re.sub("^(o$|[biesmlu]-)", lambda role: role[0].upper(), tag.strip())


def read_sentences(path: PathLike | Source, options: Options) -> list[Sentence]:
  source = path if isinstance(path, Source) else Source(path, options.encoding)
  stream = tables.open_structured(source, options)
  if not stream and conll.is_conll(source.head()[0], options):
    return from_table(conll.read_words(list(source.lines()), source.path, options), options, True)
  return from_table((stream or delimited.read(source, options)).whole(), options)
