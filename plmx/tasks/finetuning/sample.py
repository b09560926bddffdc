"""A toy task of each kind, labelled by rule from the built-in sample of Python's docstrings."""

import collections
import functools
import re
from typing import Any, NamedTuple

from plmx.data.task_files.splits import seeded_order
from plmx.data_pipelines import sample

_COUNT = 640
_TOPICS = ("file", "string", "object", "function")
_WORD = re.compile(r"\w+|\S")

Records = list[dict[str, Any]]


class _Line(NamedTuple):
  text: str
  topics: list[str]  # Those that it names, in order.


@functools.cache
def _lines() -> list[_Line]:
  texts = {line for page in sample.read() for line in page.text.split("\n") if 30 < len(line) < 120}
  lines = [_Line(text, [w for w in _WORD.findall(text) if w in _TOPICS]) for text in sorted(texts)]
  lines = [line for line in lines if line.topics]
  return [lines[n] for n in seeded_order([(line.text,) for line in lines], 0, "sample")[:_COUNT]]


def classes() -> Records:
  """The first topic that a line names."""
  return [{"text": text, "label": topics[0]} for text, topics in _lines()]


def label_sets() -> Records:
  """Every topic that it names."""
  return [{"text": text, "labels": topics} for text, topics in _lines()]


def scores() -> Records:
  """How many topics two lines name between them."""
  pairs = zip(_lines(), _lines()[1:], strict=False)
  return [
    {"text_a": a.text, "text_b": b.text, "score": len({*a.topics, *b.topics})} for a, b in pairs
  ]


def tagged() -> Records:
  """Each topic is an entity, and each number."""

  def tag(word: str) -> str:
    return "B-topic" if word in _TOPICS else "B-number" if word.isdecimal() else "O"

  sentences = (_WORD.findall(line.text) for line in _lines())
  return [{"tokens": words, "tags": list(map(tag, words))} for words in sentences]


def questions() -> Records:
  return [
    {"question": "What is the first topic?", "context": text, "answers": topics[:1]}
    for text, topics in _lines()
  ]


def choices() -> Records:
  return [
    {
      "passage": text,
      "question": "Which is named most?",
      "options": _TOPICS,
      "answer": collections.Counter(topics).most_common(1)[0][0],
    }
    for text, topics in _lines()
  ]


def _places(text: str) -> list[re.Match]:
  return [word for word in _WORD.finditer(text) if word[0].isalpha()]


def typed_mentions() -> Records:
  """Whether a line's last word is long, and whether it is a topic."""
  lasts = [(text, _places(text)[-1]) for text, _ in _lines()]
  return [
    {"text": text, "start": word.start(), "end": word.end()}
    | {"labels": ["long"] * (len(word[0]) > 6) + ["topic"] * (word[0] in _TOPICS)}
    for text, word in lasts
  ]


def relations() -> Records:
  """Whether a line's middle word comes before or after its first topic."""
  records = []
  for text, topics in _lines():
    words = _places(text)
    ends = words[len(words) // 2], next(word for word in words if word[0] == topics[0])
    label = "before" if ends[0].start() < ends[1].start() else "after"
    records.append({"text": text, "ents": [[end[0], *end.span()] for end in ends], "label": label})
  return records


def queries() -> Records:
  """A line's last words find that line, and not the one after it."""
  pairs = zip(_lines(), _lines()[1:], strict=False)
  return [{"query": " ".join(a.text.split()[-4:]), "pos": a.text, "neg": b.text} for a, b in pairs]
