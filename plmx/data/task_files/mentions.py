"""A text with one marked mention and its types, or with two and their relation."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from plmx.data import tables
from plmx.data.knowledge.linker import Link
from plmx.data.tables import columns
from plmx.data.tables.records import Options, Record, Table
from plmx.data.tables.values import as_list, as_number, composed, shown
from plmx.data.tagging import Span
from plmx.data.task_files import Example, conll, sentences
from plmx.data.task_files.labels import HIDDEN, label_name, only_labelled
from plmx.data.text_files import Source
from plmx.errors import Error
from plmx.files import PathLike

_TEXT = ("text", "sent", "sentence")
_TYPES = ("labels", "y_str", "types", "label")
_RELATION = ("label", "relation")
_FIELDS = (
  *("start", "end", "ents", "ann", "mention_span", "left_context_token", "right_context_token"),
  *("tokens", "token", "h", "t", "subj_start", "subj_end", "obj_start", "obj_end"),
)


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
      f"{size} {unit}. Correct its offsets, which count from 0."
    )
  return int(first), int(last)


def _links(record: Record, key: str, text: str) -> tuple[Link, ...]:
  """From `[id, start, end]`, with or without a score after it."""
  items = record.nested(key) or []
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
  if not isinstance(words := record.nested(key), list):
    raise Error(f"{record.place}: {key} is {shown(words)}. Make it a list of words.")
  return [record.as_text(word, key) for word in words]


def _span_of_words(record: Record, words: Sequence[str], first: Any, last: Any) -> Span:
  """`last` is inclusive, as in FewRel and TACRED."""
  after = number + 1 if (number := as_number(last)) is not None else last
  start, stop = _range(record, first, after, len(words), "words")
  return len(" ".join([*words[:start], ""])), len(" ".join(words[:stop]))


def _marked(text: str, spans: Sequence[Span], links: Sequence[Link], **fields: Any) -> Marked:
  text, moved = composed(text, itertools.chain(*spans, *((x.start, x.end) for x in links)))
  spans = tuple((moved[start], moved[end]) for start, end in spans)
  links = tuple(x._replace(start=moved[x.start], end=moved[x.end]) for x in links)
  return Marked(text=text, spans=spans, links=links, **fields)


def _typed(record: Record, key: str | None, **origin: Any) -> Marked:
  if record.key("mention_span"):  # The ultra-fine layout.
    left, right = (_words(record, f"{side}_context_token") for side in ("left", "right"))
    words = [*left, record.text("mention_span"), *right]
    text, span = " ".join(words), _span_of_words(record, words, len(left), len(left))
  else:
    text = record.text(*_TEXT)
    span = _range(record, record.need("start"), record.need("end"), len(text))
  label = None
  if key:
    types = as_list(record.need(key), record.place, ",")
    label = tuple(sorted({label_name(name, record.place) for name in types}))
  links = _links(record, "ents", text)
  return _marked(text, [span], links, label=label, **origin)


def _examples(table: Table, options: Options, names: Sequence[str], read: Any) -> list[Marked]:
  key = columns.needed_label(table, options, names, names[0])
  count, details = f"{len(table.records):,} examples", f"label from {key}" if key else ""
  columns.announce(table, count, details, [key, *_TEXT, *_FIELDS], is_chosen=True)
  examples = [read(record, key, **table.origin(record)) for record in table.records]
  return only_labelled(examples, [HIDDEN, (HIDDEN,)], table.source)


def typed_mentions(table: Table, options: Options) -> list[Marked]:
  return _examples(table, options, _TYPES, _typed)


def _from_tags(sentence: sentences.Sentence) -> list[Marked]:
  """FIGER's test file, where a tag such as `B-/person,/person/author` lists a mention's types."""
  found: list[Marked] = []
  tags = sentence.tags or ()
  for n, (tag, (start, end)) in enumerate(zip(tags, sentence.words, strict=True)):
    if tag.startswith("I-") and n and tags[n - 1] != "O":
      found[-1] = dataclasses.replace(found[-1], spans=((found[-1].spans[0][0], end),))
    elif tag != "O":
      types = tuple(sorted(set(tag[2:].split(","))))
      where: Any = {"place": sentence.place_of(n), "line": sentence.lines[n]}
      found.append(Marked(text=sentence.text, spans=((start, end),), label=types, **where))
  return found


def read_typed_mentions(path: PathLike, options: Options) -> list[Marked]:
  source = Source(path, options.encoding)
  stream = tables.open_structured(source, options)
  if stream or not conll.layout(source.head()[0].split("\n"))[0]:
    return typed_mentions((stream or tables.open_table(source, options)).whole(), options)
  tagged = sentences.read_sentences(source, dataclasses.replace(options, labelled=True))
  examples = [example for sentence in tagged for example in _from_tags(sentence)]
  return examples if options.labelled else [dataclasses.replace(e, label=None) for e in examples]


def _fewrel_link(record: Record, words: Sequence[str], key: str) -> Link:
  """From `[name, id, [[positions], ...]]`, of which the first place counts."""
  try:
    _, entity, (places, *_) = record.nested(key)
    return Link(str(entity), *_span_of_words(record, words, places[0], places[-1]))
  except (ValueError, TypeError, IndexError, KeyError):
    raise Error(
      f"{record.place}: {key} is {shown(record.find(key))}. Make it [name, id, [[positions]]]."
    ) from None


def _related(record: Record, key: str | None, **origin: Any) -> Marked:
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
  label = label_name(record.need(key), record.place) if key else None
  return _marked(text, spans, links, label=label, **origin)


def related_mentions(table: Table, options: Options) -> list[Marked]:
  first = table.records[0]
  if len(table.records) == 1 and not first.key(*_TEXT, "tokens", "token"):
    by_relation = [(name, record) for name in first for record in first.records(name)]  # FewRel.
    records = [record.holding({**record, "label": name}) for name, record in by_relation]
    table = dataclasses.replace(table, records=records or table.records)
  return _examples(table, options, _RELATION, _related)
