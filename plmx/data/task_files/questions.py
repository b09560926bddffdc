"""Questions on a passage: SQuAD's and CMRC's nested JSON, MRQA's lines, or a record a question."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from plmx.data.task_files import columns
from plmx.data.task_files.records import (
  Example,
  NoLabels,
  Options,
  Record,
  Table,
  as_number,
  plain,
  shown,
  tidy,
  warn_of,
)
from plmx.errors import Error

_QUESTION = ("question", "query_text", "query", "text")
_CONTEXT = ("context", "context_text", "passage", "text_pair", "paragraph")
_ANSWERS = ("detected_answers", "answers", "answer", "answer_text")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Question(Example):
  question: str
  context: str
  answers: tuple[str, ...] | None = None  # Empty if the passage holds no answer.
  span: tuple[int, int] | None = None  # Of the answer that is trained on.
  title: str = dataclasses.field(default="", compare=False, repr=False)

  @property
  def inputs(self) -> tuple[str, ...]:
    return self.question, self.context

  @property
  def group(self) -> tuple[str, ...]:
    return (self.context,)


class _Answer(NamedTuple):
  text: str
  start: int | None
  place: str
  stop: int | None = None  # MRQA gives it, and its span may lack the text's article or case.


def _questions(record: Record, title: str) -> Iterator[tuple[Record, Record, str]]:
  """Each question with the record that holds its passage, and its article's title."""
  title = str(record.find("title") or title)
  if record.key("paragraphs"):
    for paragraph in record.records("paragraphs"):
      yield from _questions(paragraph, title)
  else:
    for question in record.records("qas") if record.key("qas") else [record]:
      yield question, record, title


def _answer(text: Any, start: Any, place: str) -> _Answer:
  number = as_number(start)
  if start not in (None, "") and (number is None or not number.is_integer()):
    raise Error(f"{place}: answer_start is {shown(start)}. Make it a whole number.")
  text = Record({"answer": text}, place).text("answer")
  return _Answer(text, None if number is None else int(number), place)


def _answers(question: Record) -> list[_Answer]:
  given, place = question.need(*_ANSWERS), question.place
  if isinstance(given, Record) and isinstance(texts := given.need("text"), list):
    starts = given.find("answer_start") or [None] * len(texts)
    if not isinstance(starts, list) or len(starts) != len(texts):
      raise Error(f"{place}: the answers' text and answer_start differ in length. Mend them.")
    return [_answer(text, start, place) for text, start in zip(texts, starts, strict=True)]
  if not isinstance(given, list | Record):
    return [_answer(given, question.find("answer_start"), place)]
  answers = []
  for item in given if isinstance(given, list) else [given]:
    if not isinstance(item, Record):
      answers.append(_answer(item, None, place))
      continue
    match item.find("char_spans"):
      case [[int(first), int(last)], *_]:
        answers.append(_Answer(item.text("text"), first, item.place, last + 1))
      case _:
        answers.append(_answer(item.need("text"), item.find("answer_start", "start"), item.place))
  return answers


def _locate(answer: _Answer, context: str, faults: list[str]) -> tuple[int, int] | None:
  """The answer's offsets: the given ones if they hold it, else those of its nearest occurrence."""
  text, start = answer.text.strip(), answer.start
  if start is not None and start >= 0:
    if answer.stop and (marked := plain(context[start : answer.stop])) and marked in plain(text):
      return start, answer.stop
    start += len(answer.text) - len(answer.text.lstrip())
    if context[start : start + len(text)].lower() == text.lower():
      return start, start + len(text)
  found = [m.span() for m in re.finditer(re.escape(text), context, re.IGNORECASE)]
  if start is not None or not found:
    at = "" if start is None else f"not at its offset, {answer.start}, "
    where = "but elsewhere in the passage" if found else f"{at and 'and '}nowhere in the passage"
    faults.append(f"{answer.place}: the answer {shown(text)} is {at}{where}")
  return min(found, key=lambda span: abs(span[0] - (start or 0)), default=None)


def from_table(table: Table, options: Options) -> list[Question]:
  question_keys, context_keys = _QUESTION, _CONTEXT
  if options.text_columns:
    keys = columns.text_columns(table, dataclasses.replace(options, num_texts=2))
    question_keys, context_keys = (keys[0],), (keys[1],)  # type: ignore[assignment]
  found = [item for record in table.records for item in _questions(record, "")]
  if not found:
    raise Error(f"{table.source} holds no questions. Give a file that does.")
  examples, faults, contexts = [], list[str](), dict[int, str]()
  for question, holder, title in found:
    if id(holder) not in contexts:
      contexts[id(holder)] = holder.text(*context_keys)
    context, answers, span = contexts[id(holder)], None, None
    text = tidy(question.text(*question_keys))
    if options.labelled:
      if not any(other.key(*_ANSWERS) for other, _, _ in found):
        raise NoLabels(f"{table.source} has no answers. For such a file, use plmx predict.")
      is_impossible = str(question.find("is_impossible")).lower() in ("true", "1")
      given = [] if is_impossible else [a for a in _answers(question) if a.text.strip()]
      spans = [_locate(answer, context, faults) for answer in given]
      answers, span = tuple(a.text for a in given), next(filter(None, spans), None)
    identity = question.find("qid", *columns.ID_NAMES)
    examples.append(
      Question(
        question=text,
        context=context,
        answers=answers,
        span=span,
        title=title,
        place=question.place,
        id=identity,
      )
    )
  if options.labelled and not any(example.answers for example in examples) and len(examples) > 20:
    raise NoLabels(f"No question in {table.source} has an answer. For it, use plmx predict.")
  unanswerable = sum(example.answers == () for example in examples)
  about = f"{len(contexts):,} passages" + f", {unanswerable:,} unanswerable" * bool(unanswerable)
  table.announce(len(examples), "questions", about)
  warn_of(faults, "answer(s) are misplaced. Scoring uses their text, training the nearest match")
  return examples
