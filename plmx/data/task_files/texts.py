"""One text or two, with a class, a score or a set of labels."""

import ast
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from plmx.data.task_files import columns
from plmx.data.task_files.records import (
  Example,
  NoLabels,
  Options,
  Record,
  Table,
  as_number,
  require_whole,
  shown,
  tidy,
  warn_of,
)
from plmx.errors import LITERAL_FAULTS, Error

_NO_MAJORITY = "-"  # SNLI's and MNLI's gold label where their annotators disagreed.
_WHOLE = re.compile(r"(-?\d+)([.,]00?)?")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")
_GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Texts(Example):
  texts: tuple[str, ...]
  label: Any = None  # A name, a number or a tuple of names.

  @property
  def inputs(self) -> tuple[str, ...]:
    return self.texts


def label_name(value: Any, place: str) -> str:
  """One spelling for what formats and spreadsheets spell in several: 1, "1" and "1.0"."""
  if isinstance(value, dict | list | bytes):
    raise Error(
      f"{place}: the label is {shown(value)}, but it must be one name or number. For several "
      "labels a row, use task.kind=multilabel."
    )
  name = tidy(require_whole(str(value), f"{place}: the label"))
  if whole := _WHOLE.fullmatch(unicodedata.normalize("NFKC", name)):
    return whole[1]
  if _SCIENTIFIC.fullmatch(name) and float(name).is_integer():
    return str(int(float(name)))
  return name.lower() if name.lower() in ("true", "false") else name


def _is_missing(value: Any) -> bool:
  return value is None or value != value or (isinstance(value, str) and not value.strip())


def _require_labels(table: Table, key: str) -> None:
  absent = [record for record in table.records if _is_missing(record.find(key))]
  if len(absent) == len(table.records):
    raise NoLabels(f"{table.source} has no labels in {key}. For such a file, use plmx predict.")
  if absent:
    raise Error(
      f"{absent[0].place}: the label ({key}) is missing, as on {len(absent):,} row(s) in all. Fill "
      "it in, or remove the row."
    )


def _examples(
  table: Table, keys: Sequence[str], about: str, label_of: Callable[[Record], Any]
) -> list[Texts]:
  if empty := next((key for key in keys if all(map(_is_missing, table.column(key)))), None):
    raise Error(f"{table.source} has no text in the column {empty}. Set data.text_columns.")
  word = "" if table.named else "column "
  table.announce(len(table.records), "rows", f"text from {word}{' and '.join(keys)}{about}")
  examples = [
    Texts(
      texts=tuple(tidy(record.text(key)) for key in keys),
      label=label_of(record),
      place=record.place,
      id=record.find(*columns.ID_NAMES) if table.named else None,
    )
    for record in table.records
  ]
  warn_of(
    [e.place for e in examples if not all(e.texts)], "row(s) have an empty text, and are kept"
  )
  return examples


def _from(table: Table, key: str) -> str:
  return f", label from {'' if table.named else 'column '}{key}"


def read_unlabelled(table: Table, options: Options) -> list[Texts]:
  return _examples(table, columns.text_columns(table, options), "", lambda _: None)


def _refuse_strays(examples: Sequence[Texts]) -> None:
  """Among numbered classes, a rare `n/a` or `#REF!` is a fault and not one more class."""
  strays = [example for example in examples if as_number(example.label) is None]
  numbers = {example.label for example in examples} - {example.label for example in strays}
  if len(numbers) > 1 and 0 < len(strays) <= max(len(examples) // 100, len(examples) > 5):
    raise Error(
      f"{strays[0].place}: the label is {shown(strays[0].label)}, but nearly all others are "
      "numbers. Correct it, or remove the row."
    )


def read_classes(table: Table, options: Options) -> list[Texts]:
  keys = columns.text_columns(table, options)
  key = columns.label_column(table, options, keys, numeric=False)
  _require_labels(table, key)
  examples = _examples(table, keys, _from(table, key), lambda r: label_name(r.find(key), r.place))
  if {example.label for example in examples} == {"-1"}:
    raise NoLabels(f"{table.source} hides its labels as -1. For such a file, use plmx predict.")
  if key == table.columns.key("gold_label"):
    undecided = [example.place for example in examples if example.label == _NO_MAJORITY]
    warn_of(undecided, f"row(s) have no gold label ({_NO_MAJORITY}), and are left out")
    examples = [example for example in examples if example.label != _NO_MAJORITY]
  _refuse_strays(examples)
  return examples


def _check_commas(table: Table, key: str) -> None:
  """1,250 is a decimal only if some other cell, such as 0,5, shows that commas are decimal."""
  with_comma = [r for r in table.records if isinstance(r.find(key), str) and "," in r.find(key)]
  if with_comma and all(_GROUPED_DIGITS.fullmatch(r.find(key).strip()) for r in with_comma):
    values = [str(value) for value in table.column(key)]
    # Thousands would stand beside numbers that have no comma.
    if len(with_comma) < len(values):
      raise Error(
        f"{with_comma[0].place}: {with_comma[0].find(key)} is ambiguous, since its comma may mark "
        "decimals or thousands. Write the scores with a decimal point and no other mark."
      )


def read_scores(table: Table, options: Options) -> list[Texts]:
  keys = columns.text_columns(table, options)
  key = columns.label_column(table, options, keys, numeric=True)
  _require_labels(table, key)
  _check_commas(table, key)

  def score(record: Record) -> float:
    if (number := as_number(record.find(key))) is None:
      raise Error(
        f"{record.place}: the score ({key}) is {shown(record.find(key))}, which is not a number. "
        "Correct it; for classes, use task.kind=classify."
      )
    return number

  return _examples(table, keys, _from(table, key), score)


def _is_flag(value: Any) -> bool:
  return not isinstance(value, list | dict) and label_name(value, "") in ("0", "1", "true", "false")


def _is_on(value: Any) -> bool:
  return label_name(value, "") in ("1", "true")


def as_list(value: Any, separator: str) -> list[Any]:
  if isinstance(value, str) and value.strip().startswith("["):
    try:
      return list(ast.literal_eval(value.strip()))  # As pandas writes a list into a cell.
    except LITERAL_FAULTS:
      value = value.strip("[] ")
  if isinstance(value, str):
    return [part for part in value.split(separator) if part.strip()]
  return value if isinstance(value, list) else [] if _is_missing(value) else [value]


def _flag_columns(table: Table, keys: Sequence[str]) -> list[str]:
  """Those of mostly 0 and 1. Every cell of them must then be one."""
  others = [
    key for key in table.columns if key not in (*keys, table.columns.key(*columns.ID_NAMES))
  ]
  flags = [key for key in others if sum(map(_is_flag, table.column(key))) > len(table.records) / 2]
  for record in table.records:
    # By the exact name, since these are labels: C is not C++.
    for key in flags:
      if not _is_flag(value := record.get(key)):
        raise Error(f"{record.place}: {key} is {shown(value)}. Make it 0 or 1.")
  return flags


def read_label_sets(table: Table, options: Options) -> list[Texts]:
  """A list of names, names in one cell, a list of 0 and 1, or a column of 0 and 1 for each."""
  keys = columns.text_columns(table, options)
  has_column = options.label_column is not None or table.columns.key("label", "labels")
  if not has_column and len(flags := _flag_columns(table, keys)) > 1:
    about = f", labels from the columns {', '.join(flags)}"
    return _examples(table, keys, about, lambda r: tuple(sorted(k for k in flags if _is_on(r[k]))))
  key = columns.label_column(table, options, keys, numeric=False)
  if all(map(_is_missing, table.column(key))):
    raise NoLabels(f"{table.source} has no labels in {key}. For such a file, use plmx predict.")
  for record in table.records:
    if record.key(key) is None:
      record.need(key)
  cells = "".join(value for value in table.column(key) if isinstance(value, str))
  separator = next((mark for mark in "|;" if mark in cells), ",")
  lists = [as_list(value, separator) for value in table.column(key)]
  are_flags = len({len(items) for items in lists}) == 1 < len(lists[0]) and all(
    _is_flag(item) for items in lists for item in items
  )

  def names(record: Record) -> tuple[str, ...]:
    items = as_list(record.find(key), separator)
    if are_flags:
      return tuple(str(number) for number, item in enumerate(items) if _is_on(item))
    return tuple(sorted({label_name(item, record.place) for item in items}))

  return _examples(table, keys, _from(table, key), names)
