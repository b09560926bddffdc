"""A text with one marked mention and its types, or with two and their relation."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from plmx.data.knowledge.linker import Link
from plmx.data.task_files import columns, sentences, tables, texts
from plmx.data.task_files.delimited import read_delimited
from plmx.data.task_files.records import (
  Example,
  NoLabels,
  Options,
  Record,
  Table,
  as_number,
  shown,
)
from plmx.errors import Error
from plmx.files import PathLike

Span = tuple[int, int]  # Characters; the end is exclusive.
_TEXT = ("text", "sent", "sentence")
_TYPES = ("labels", "y_str", "types", "label")
_RELATION = ("label", "relation")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Marked(Example):
  text: str
  spans: tuple[Span, ...]  # The mention, or the head and the tail.
  links: tuple[Link, ...] = ()
  label: Any = None  # A tuple of types, or a relation.

  @property
  def inputs(self) -> tuple[str, ...]:
    return self.text, " ".join(str(offset) for span in self.spans for offset in span)

  @property
  def compared(self) -> tuple[str, ...]:
    """The text up to an offset tells where a mention stands in tokens, whatever the spacing."""
    return self.text, *(self.text[:offset] for span in self.spans for offset in span)

  @property
  def group(self) -> tuple[str, ...]:
    return (self.text,)


def _range(record: Record, start: Any, end: Any, size: int, unit: str = "characters") -> Span:
  first, last = as_number(start), as_number(end)
  if first is None or last is None or first % 1 or last % 1 or not 0 <= first < last <= size:
    raise Error(
      f"{record.place}: the mention from {shown(start)} to {shown(end)} is not inside the text's "
      f"{size} {unit}. Mend its offsets, which count from 0."
    )
  return int(first), int(last)


def _links(record: Record, key: str, text: str) -> tuple[Link, ...]:
  """From `[id, start, end]`, with or without a score after it."""
  items = record.find(key) or []
  if not isinstance(items, list) or not all(
    isinstance(item, list) and len(item) > 2 and None not in map(as_number, item[3:4])
    for item in items
  ):
    raise Error(
      f"{record.place}: {key} is {shown(items)}. Make it a list of [id, start, end, score]."
    )
  return tuple(
    Link(str(item[0]), *_range(record, item[1], item[2], len(text)), *map(float, item[3:4]))
    for item in items
  )


def _words(record: Record, key: str) -> list[str]:
  if not isinstance(words := record.need(key), list):
    raise Error(f"{record.place}: {key} is {shown(words)}. Make it a list of words.")
  return [Record({key: word}, record.place).text(key) for word in words]


def _span_of_words(record: Record, words: Sequence[str], first: Any, last: Any) -> Span:
  """`last` is inclusive, as in FewRel and TACRED."""
  after = number + 1 if (number := as_number(last)) is not None else last
  start, stop = _range(record, first, after, len(words), "words")
  return len(" ".join([*words[:start], ""])), len(" ".join(words[:stop]))


def _label_key(table: Table, options: Options, names: Sequence[str]) -> str | None:
  if not options.labelled:
    return None
  if options.label_column is not None:
    return columns.asked_for(table, "data.label_column", options.label_column)
  if not (key := table.columns.key(*names)):
    raise NoLabels(
      f"{table.source} has no {names[0]} (it has: {', '.join(table.columns)}). Set "
      "data.label_column; for an unlabelled file, use plmx predict."
    )
  return key


def _example(record: Record, **fields: Any) -> Marked:
  return Marked(**fields, place=record.place, id=record.find(*columns.ID_NAMES))


def _typed(record: Record, key: str | None) -> Marked:
  if record.key("mention_span"):  # The ultra-fine layout.
    left, right = (_words(record, f"{side}_context_token") for side in ("left", "right"))
    words = [*left, record.text("mention_span"), *right]
    text, span = " ".join(words), _span_of_words(record, words, len(left), len(left))
  else:
    text = record.text(*_TEXT)
    span = _range(record, record.need("start"), record.need("end"), len(text))
  label = None
  if key:
    types = texts.as_list(record.need(key), ",")
    label = tuple(sorted({texts.label_name(name, record.place) for name in types}))
  return _example(record, text=text, spans=(span,), links=_links(record, "ents", text), label=label)


def typed_mentions(table: Table, options: Options) -> list[Marked]:
  key = _label_key(table, options, _TYPES)
  table.announce(len(table.records), "mentions", f"types from {key}" if key else "")
  return [_typed(record, key) for record in table.records]


def _from_tags(sentence: sentences.Sentence) -> list[Marked]:
  """FIGER's test file, where a tag such as `B-/person,/person/author` lists a mention's types."""
  found: list[Marked] = []
  tags = sentence.tags or ()
  for n, (tag, (start, end)) in enumerate(zip(tags, sentence.words, strict=True)):
    if tag.startswith("I-") and n and tags[n - 1] != "O":
      found[-1] = dataclasses.replace(found[-1], spans=((found[-1].spans[0][0], end),))
    elif tag != "O":
      types, place = tuple(sorted(set(tag[2:].split(",")))), sentence.place_of(n)
      found.append(Marked(text=sentence.text, spans=((start, end),), label=types, place=place))
  return found


def read_typed_mentions(path: PathLike, options: Options) -> list[Marked]:
  found = tables.open_source(path, options)
  if isinstance(found, str) and sentences.has_tags(found):
    tagged = sentences.read_sentences(path, dataclasses.replace(options, labelled=True))
    examples = [example for sentence in tagged for example in _from_tags(sentence)]
    return examples if options.labelled else [dataclasses.replace(e, label=None) for e in examples]
  if isinstance(found, str):
    found = read_delimited(found, os.fspath(path), options)
  return typed_mentions(tables.require_records(found), options)


def _fewrel_link(record: Record, words: Sequence[str], key: str) -> Link:
  """From `[name, id, [[positions], ...]]`, of which the first place counts."""
  try:
    _, entity, (places, *_) = record.need(key)
    return Link(str(entity), *_span_of_words(record, words, places[0], places[-1]))
  except (ValueError, TypeError, IndexError, KeyError):
    raise Error(
      f"{record.place}: {key} is {shown(record.find(key))}. Make it [name, id, [[positions]]]."
    ) from None


def _related(record: Record, key: str | None) -> Marked:
  links: Sequence[Link]
  if record.key("h"):
    words = _words(record, "tokens")
    text, links = " ".join(words), [_fewrel_link(record, words, end) for end in "ht"]
    spans = [(link.start, link.end) for link in links]
  elif record.key("subj_start"):
    words = _words(record, record.key("token", "tokens") or "token")
    ends = [(record.need(f"{end}_start"), record.need(f"{end}_end")) for end in ("subj", "obj")]
    text, spans = " ".join(words), [_span_of_words(record, words, *end) for end in ends]
    links = _links(record, "ann", text)
  else:
    text = record.text(*_TEXT)
    if len(marks := _links(record, "ents", text)) != 2:
      raise Error(
        f"{record.place}: ents must be the head and the tail, each as [id, start, end]. The "
        "layouts of FewRel and TACRED work too."
      )
    # The files of ERNIE's authors start a mention of the first word at 1.
    spans = [
      (0 if m.start == 1 and text[:2].isalnum() and text[:2].isascii() else m.start, m.end)
      for m in marks
    ]
    gold = [Link(mark.entity, *span) for mark, span in zip(marks, spans, strict=True)]
    links = _links(record, "ann", text) if record.key("ann") else gold
  label = texts.label_name(record.need(key), record.place) if key else None
  return _example(record, text=text, spans=tuple(spans), links=tuple(links), label=label)


def related_mentions(table: Table, options: Options) -> list[Marked]:
  first = table.records[0]
  if len(table.records) == 1 and not first.key(*_TEXT, "tokens", "token"):
    by_relation = [(name, record) for name in first for record in first.records(name)]  # FewRel.
    records = [Record({**record, "label": name}, record.place) for name, record in by_relation]
    table = tables.require_records(dataclasses.replace(table, records=records))
  key = _label_key(table, options, _RELATION)
  table.announce(len(table.records), "pairs of mentions", f"relation from {key}" if key else "")
  return [_related(record, key) for record in table.records]
