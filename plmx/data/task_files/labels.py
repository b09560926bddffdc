"""The names of a model's outputs, and how a file's spellings map onto them."""

import collections
import unicodedata
from collections.abc import Iterable, Sequence

from plmx import log
from plmx.data.task_files.records import as_count
from plmx.errors import Error, suggestion

_MOST_LISTED = 12


def _folded(name: str) -> str:
  return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def collect(names: Iterable[str]) -> tuple[str, ...]:
  """The distinct names in order. Of spellings that differ only in case, the commonest stands."""
  counts, kept = collections.Counter(names), dict[str, str]()
  for name in sorted(counts, key=lambda name: (-counts[name], name)):
    if kept.setdefault(_folded(name), name) != name:
      log.info(f"The label {name!r} is read as {kept[_folded(name)]!r}.")
  are_numbers = all(as_count(name.removeprefix("-")) >= 0 for name in kept)
  if are_numbers:
    return tuple(kept[name] for name in sorted(kept, key=int))
  return tuple(sorted(kept.values()))


def listed(labels: Sequence[str]) -> str:
  more = f" and {len(labels) - _MOST_LISTED} more" if len(labels) > _MOST_LISTED else ""
  return ", ".join(labels[:_MOST_LISTED]) + more


class LabelIds:
  """With `by_number`, a file may give an output's number from 0 instead of its name."""

  def __init__(self, labels: Sequence[str], by_number: bool = False) -> None:
    self._labels = labels
    self._ids = {str(n): n for n in range(len(labels))} if by_number else {}
    self._ids |= {_folded(name): n for n, name in enumerate(labels)}
    self._ids |= {name: n for n, name in enumerate(labels)}

  def find(self, name: str) -> int | None:
    return self._ids.get(name, self._ids.get(_folded(name)))

  def of(self, name: str, place: str) -> int:
    if (found := self.find(name)) is None:
      near = suggestion(name, self._labels)
      raise Error(
        f"{place}: the label {name!r} is not one of the model's: {listed(self._labels)}. "
        f"{near + ' ' if near.startswith('Did') else ''}Correct it, or train with every label in "
        "data.labels."
      )
    return found
