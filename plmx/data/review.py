"""What a model got wrong on a set, in one form for every task."""

import collections
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

MOST_SHOWN = 50  # Mistakes in a report.
Label = str | None  # None stands against a gold item that was missed, or a found one that is wrong.


class Mark(NamedTuple):
  """Characters to highlight, end exclusive."""

  start: int
  end: int
  label: str = ""
  is_wrong: bool = False


class Line(NamedTuple):
  name: str
  text: str
  marks: Sequence[Mark] = ()


class Mistake(NamedTuple):
  severity: float  # Only its order counts.
  place: str
  lines: Sequence[Line]


class Review(NamedTuple):
  worst: Sequence[Mistake] = ()  # The worst first.
  order: str = ""  # Completes "First come those ...".
  confusions: Mapping[tuple[Label, Label], int] = {}  # By gold label, then by the model's.


def worst_of(mistakes: Iterable[Mistake]) -> list[Mistake]:
  return heapq.nlargest(MOST_SHOWN, mistakes, key=lambda mistake: mistake.severity)


def text_lines(texts: Sequence[str]) -> list[Line]:
  names = ["Text"] if len(texts) == 1 else [f"Text {n + 1}" for n in range(len(texts))]
  return list(map(Line, names, texts))


def per_label(confusions: Mapping[tuple[Label, Label], int]) -> dict[str, dict[str, float]]:
  """For each label that is gold or found at least once. `count` is of the gold ones."""
  gold, found = collections.Counter[Label](), collections.Counter[Label]()
  for (ours, theirs), count in confusions.items():
    gold[ours] += count
    found[theirs] += count
  scores = {}
  for label in sorted(name for name in gold | found if name is not None):
    hits = confusions.get((label, label), 0)
    scores[label] = {
      "precision": hits / max(found[label], 1),
      "recall": hits / max(gold[label], 1),
      "f1": 2 * hits / (found[label] + gold[label]),
      "count": gold[label],
    }
  return scores


def sameness(confusions: Mapping[tuple[Label, Label], int]) -> str | None:
  """A sentence for a model that says the same of everything, where the gold answers differ."""
  gold = {label for label, _ in confusions if label is not None}
  found = {label for _, label in confusions}
  if found == {None}:
    return "The model finds nothing in any example, so it has not learned this task."
  if len(found) == 1 and len(gold) > 1:
    return f"The model answers {found.pop()!r} for every example, so it has not learned this task."
  return None
