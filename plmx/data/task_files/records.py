"""Records that know where they came from, and the options for reading them."""

import dataclasses
import functools
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plmx import log
from plmx.errors import Error

_NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|[.,]\d++)([eE][-+]?\d+)?")
_MOST_SHOWN, _MOST_DIGITS = 5, 18


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
  """The `data.*` settings of the same names. What is None is worked out from the file."""

  format: str | None = None
  encoding: str | None = None
  header: bool | None = None
  text_columns: Sequence[str | int] | None = None
  label_column: str | int | None = None
  # Not settings:
  labelled: bool = True  # False reads no labels, even if the file has them.
  num_texts: int | None = None  # How many texts the model takes, if that is known.
  # The columns that were named in training, which are used again if the file has them.
  usual_text_columns: Sequence[str | int] | None = None
  usual_label_column: str | int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Example:
  """Two examples are equal if their content is, wherever they stand."""

  place: str = dataclasses.field(default="", compare=False, repr=False)
  id: Any = dataclasses.field(default=None, compare=False, repr=False)

  @property
  def inputs(self) -> tuple[str, ...]:
    """What the model sees."""
    raise NotImplementedError

  @property
  def compared(self) -> tuple[str, ...]:
    """Two examples are the same if the tokens of these texts are."""
    return self.inputs

  @property
  def group(self) -> tuple[str, ...]:
    """Examples that share this stay on one side of a split."""
    return self.inputs


class NoLabels(Error):
  """The file has no labels at all."""


@functools.lru_cache(4096)
def plain(name: str) -> str:
  """A field's name without its case, spaces and punctuation."""
  return "".join(c for c in unicodedata.normalize("NFKC", name).casefold() if c.isalnum())


def as_number(value: Any) -> float | None:
  """A finite number, with a decimal point or a decimal comma; None for anything else."""
  if isinstance(value, str):
    text = unicodedata.normalize("NFKC", value).strip().replace("\N{MINUS SIGN}", "-")
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
  is_number = isinstance(value, int | float) and not isinstance(value, bool)
  return float(value) if is_number and abs(value) <= sys.float_info.max else None


def as_count(text: str) -> int:
  """What a run of digits says, or -1. Python's `int` raises on thousands of them."""
  return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else -1


def require_whole(text: str, what: str) -> str:
  """JSON can spell half of a surrogate pair, which can be neither tokenized nor written."""
  try:
    text.encode()
  except UnicodeEncodeError as error:
    raise Error(f"{what} holds half a character, {text[error.start]!r}. Remove it.") from None
  return text


def tidy(text: str) -> str:
  """With accents composed, as macOS and some editors do not save them. It moves offsets."""
  return unicodedata.normalize("NFC", text).strip()


def shown(value: Any) -> str:
  text = repr(value)
  return text if len(text) <= 60 else f"{text[:57]}..."


class Record(dict[str, Any]):
  """A row or JSON object. Fields are looked up by their `plain` names."""

  def __init__(self, fields: Mapping[str, Any] | Iterable[tuple[str, Any]], place: str) -> None:
    super().__init__(fields)
    self.place = place

  def key(self, *names: str) -> str | None:
    """The first of these fields that the record has, as the file spells it."""
    for name in names:
      for key in [name] if name in self else self:
        if plain(key) == plain(name):
          return key
    return None

  def find(self, *names: str) -> Any:
    key = self.key(*names)
    return None if key is None else self[key]

  def need(self, *names: str) -> Any:
    value = self.find(*names)
    if value is None:
      has = ", ".join(key for key, item in self.items() if item is not None) or "no fields"
      raise Error(f"{self.place}: {names[0]} is missing (the record has {has}). Add it.")
    return value

  def text(self, *names: str) -> str:
    """A text field. A list of paragraphs is joined."""
    value = self.need(*names)
    parts = value if isinstance(value, list) else [value]
    if any(isinstance(part, dict | list | bytes | None) for part in parts):
      raise Error(f"{self.place}: {names[0]} is {shown(value)}, but it must be text. Correct it.")
    return require_whole(" ".join(map(str, parts)), f"{self.place}: {names[0]}")

  def records(self, *names: str) -> list["Record"]:
    value = self.need(*names)
    if not isinstance(value, list) or not all(isinstance(item, Record) for item in value):
      raise Error(f"{self.place}: {names[0]} is {shown(value)}. Make it a list of objects.")
    return value


def located(value: Any, place: str) -> Any:
  """`value` with every mapping in it turned into a record of that place."""
  if isinstance(value, Mapping):
    return Record(((str(key), located(item, place)) for key, item in value.items()), place)
  if hasattr(value, "tolist"):
    value = value.tolist()
  if isinstance(value, list | tuple):
    return [located(item, place) for item in value]
  return value


@dataclasses.dataclass(frozen=True)
class Table:
  source: str
  form: str  # How it was read, in words.
  records: list[Record]
  named: bool = True  # Without a header, the fields are called 1, 2, 3 and so on.

  @functools.cached_property
  def columns(self) -> Record:
    return Record({key: None for record in self.records for key in record}, self.source)

  def column(self, key: str) -> list[Any]:
    return [record.find(key) for record in self.records]

  def announce(self, count: int, unit: str, details: str = "") -> None:
    if self.form:
      log.info(f"{self.source}: {count:,} {unit}; {self.form}{details and '; '}{details}.")


def warn_of(faults: Sequence[str], outcome: str) -> None:
  """Names the first few faults, each with its place, and says what became of them all."""
  if faults:
    more = [f"and {len(faults) - _MOST_SHOWN:,} more"] if len(faults) > _MOST_SHOWN else []
    log.warn("\n  ".join([f"{len(faults):,} {outcome}:", *faults[:_MOST_SHOWN], *more]))
