"""Multiple choice: MedQA's, MMLU's, RACE's, SWAG's and LinkBERT's layouts."""

import dataclasses
import itertools
import re
import string
from collections.abc import Iterator
from typing import Any

from plmx.data.task_files import columns
from plmx.data.task_files.records import (
  Example,
  NoLabels,
  Options,
  Record,
  Table,
  as_count,
  plain,
  shown,
  tidy,
)
from plmx.data.task_files.texts import label_name
from plmx.errors import Error

_QUESTION = ("question", "sent1", "startphrase", "query", "prompt", "text")
_PASSAGE = ("article", "passage", "context")
_LISTS = ("options", "choices", "endings")
_ANSWER = ("answer_idx", "answer_key", "label", "answer", "correct")
_OPTION_COLUMN = re.compile(r"(ending|option|choice|op)([a-j]|\d+)|[a-j]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices(Example):
  passage: str
  question: str
  options: tuple[str, ...]
  names: tuple[str, ...]  # What the file calls each option.
  label: int | None = None

  @property
  def inputs(self) -> tuple[str, ...]:
    return self.passage, self.question, *self.options

  @property
  def group(self) -> tuple[str, ...]:
    return (self.passage,) if self.passage else self.inputs


def _one_question_each(record: Record) -> Iterator[Record]:
  """RACE lists the questions, options and answers of one article side by side."""
  if not isinstance(questions := record.find("questions"), list):
    yield record
    return
  options, answers = record.need("options"), record.find("answers") or [None] * len(questions)
  if not all(isinstance(each, list) and len(each) == len(questions) for each in (options, answers)):
    raise Error(f"{record.place}: questions, options and answers differ in length. Mend them.")
  for question, four, answer in zip(questions, options, answers, strict=True):
    fields = {"question": question, "options": four, "answer": answer}
    yield Record({"article": record.text(*_PASSAGE), **fields}, record.place)


def _named(record: Record, has_answers: bool) -> Record:
  """MMLU's columns: the question, the options, and the answer."""
  question, *rest = record.values()
  answer = {"answer": rest.pop()} if has_answers and rest else {}
  return Record({"question": question, "options": rest, **answer}, record.place)


def _options(record: Record) -> dict[str, Any]:
  given = record.find(*_LISTS)
  if isinstance(given, Record) and isinstance(given.find("text"), list):  # ARC's layout.
    names, texts = given.need("label"), given.need("text")
    if not isinstance(names, list) or len(names) != len(texts):
      raise Error(f"{record.place}: the options' labels are {shown(names)}. List one for each.")
    return dict(zip((label_name(name, record.place) for name in names), texts, strict=True))
  if isinstance(given, Record):
    return dict(sorted(given.items()))
  if not isinstance(given, list):
    keys = [key for key in record if _OPTION_COLUMN.fullmatch(plain(key))]
    given = [record[key] for key in sorted(keys, key=lambda key: (len(plain(key)), plain(key)))]
  while given and given[-1] in ("", None):
    given = given[:-1]
  names = itertools.chain(string.ascii_uppercase, map(str, itertools.count(26)))
  return dict(zip(names, given, strict=False))


def _label(answer: str, example: Choices, first_number: int) -> int:
  """From an option's name, its number or its text."""
  names = [name.casefold() for name in example.names]
  if (name := answer.strip("(). ").casefold()) in names:
    return names.index(name)
  if 0 <= as_count(answer) - first_number < len(names):
    return int(answer) - first_number
  if answer in example.options:
    return example.options.index(answer)
  raise Error(
    f"{example.place}: the answer is {shown(answer)}, but the options are "
    f"{', '.join(example.names)}. Give an option's name, its number from 0, or its text."
  )


def from_table(table: Table, options: Options) -> list[Choices]:
  records = [single for record in table.records for single in _one_question_each(record)]
  if not table.named:
    last = [label_name([*record.values()][-1], record.place) for record in records]
    has_answers = sum(len(cell) == 1 for cell in last) > len(last) / 2
    if options.labelled and not has_answers:
      raise NoLabels(
        f"{table.source} has no header, and its last column holds no answer letters. Add a header "
        "such as question,A,B,C,D,answer. For a file without answers, use plmx predict."
      )
    records = [_named(record, has_answers) for record in records]
  question_keys, answer_keys = list(_QUESTION), list(_ANSWER)
  if options.text_columns and table.named:
    question_keys = [columns.asked_for(table, "data.text_columns", options.text_columns[0])]
  if options.label_column is not None and table.named:
    answer_keys = [columns.asked_for(table, "data.label_column", options.label_column)]
  examples = []
  for record in records:
    given = Record(_options(record), record.place)
    if len(given) < 2:
      raise Error(
        f"{record.place}: found {len(given)} option(s) among {', '.join(record)}. Give a list "
        "called options, or the columns A, B, C and so on."
      )
    stem = record.text("sent2") if record.find("sent2") else ""
    examples.append(
      Choices(
        passage=tidy(record.text(*_PASSAGE)) if record.find(*_PASSAGE) else "",
        question=tidy(record.text(*question_keys)),
        options=tuple(tidy(f"{stem} {given.text(name)}") for name in given),
        names=tuple(given),
        place=record.place,
        id=record.find(*columns.ID_NAMES),
      )
    )
  if options.labelled:
    if all(record.find(*answer_keys) in (None, "", -1) for record in records):
      raise NoLabels(f"{table.source} has no answers. For such a file, use plmx predict.")
    answers = [label_name(record.need(*answer_keys), record.place) for record in records]
    # Numbers count from 1 only where one of them is too large to count from 0.
    from_one = "0" not in answers and any(
      answer == str(len(example.options)) for answer, example in zip(answers, examples, strict=True)
    )
    examples = [
      dataclasses.replace(example, label=_label(answer, example, int(from_one)))
      for answer, example in zip(answers, examples, strict=True)
    ]
  most = max((len(example.options) for example in examples), default=0)
  table.announce(len(examples), "questions", f"up to {most} options")
  return examples
