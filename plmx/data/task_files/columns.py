"""Which columns hold the texts and the label: by the user's word, by name, or by content."""

import re
import statistics
from collections.abc import Sequence
from typing import Any

from plmx.data.task_files.records import NoLabels, Options, Table, as_count, as_number, plain
from plmx.errors import Error, suggestion

_PAIRS = [
  pair.split()
  for pair in (
    *("sentence1 sentence2", "text_a text_b", "text1 text2", "text text_pair", "sent1 sent2"),
    *("sentence_a sentence_b", "question1 question2", "1string 2string", "premise hypothesis"),
    *("question sentence", "question passage", "question context", "question contexts"),
    *("query passage", "query document", "q1 q2", "s1 s2"),
  )
]
_SINGLES = (
  *("text", "sentence", "text_a", "sentence1", "review", "content", "document", "abstract"),
  *("comment_text", "comment", "tweet", "message", "body", "文本", "句子", "评论"),
)
CLASS_NAMES = (
  *("gold_label", "label", "final_decision", "labels", "quality", "is_duplicate", "class"),
  *("entailment_judgment", "sentiment", "target", "category", "categories", "tags", "标签", "类别"),
)
SCORE_NAMES = ("score", "relatedness_score", "similarity", "label", "target", "rating", "分数")
ID_NAMES = ("id", "qid", "query_id", "idx", "index", "guid", "pair_id", "pmid")
KNOWN_NAMES = frozenset(
  plain(name)
  for names in (*_PAIRS, _SINGLES, CLASS_NAMES, SCORE_NAMES, ID_NAMES, ("answer", "tokens"))
  for name in names
)
_IDEOGRAPH = r"\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"
_WORD = re.compile(rf"[{_IDEOGRAPH}]{{1,2}}|[^\s{_IDEOGRAPH}]+")
_SAMPLED = 2000


def count_words(text: str) -> int:
  """Roughly, in any script."""
  return len(_WORD.findall(text))


def _listed(table: Table) -> str:
  return ", ".join(table.columns)


def asked_for(table: Table, setting: str, column: str | int) -> str:
  """The column that the user gave by its name, or by its number from 1."""
  keys = list(table.columns)
  if key := table.columns.key(str(column)):
    return key
  if 1 <= as_count(str(column)) <= len(keys):
    return keys[int(column) - 1]
  raise Error(
    f"{setting} names the column {column!r}, which {table.source} does not have. "
    f"{suggestion(str(column), keys)}"
  )


def _usual(table: Table, columns: Sequence[str | int | None] | None) -> list[str]:
  """Only by name: in a file without labels, the same number may be another column."""
  keys = [
    table.columns.key(c) if table.named and isinstance(c, str) else None for c in columns or ()
  ]
  return [key for key in keys if key] if all(keys) else []


def _sample(table: Table, key: str) -> list[Any]:
  step = len(table.records) // _SAMPLED + 1
  return [record.find(key) for record in table.records[::step]]


def _wordiness(values: Sequence[Any]) -> float:
  """Words in an average cell, discounted for repetition. Prose scores above 1.5; codes do not."""
  if not all(isinstance(value, str | None) for value in values):
    return 0
  texts = [value for value in values if value and as_number(value) is None]
  if len(texts) <= len(values) / 2:
    return 0
  words = statistics.fmean(map(count_words, texts))
  return words * min(1, 3 * len(set(texts)) / len(texts))


def text_columns(table: Table, options: Options) -> list[str]:
  if options.text_columns:
    found = [asked_for(table, "data.text_columns", column) for column in options.text_columns]
  else:
    found = _usual(table, options.usual_text_columns) or _guess_texts(table, options)
  if len(found) not in (1, 2):
    what = f"text in {len(found)} columns ({', '.join(found)})" if found else "no column of text"
    raise Error(
      f"{table.source} has {what}, but an example is one text or two. Set data.text_columns to "
      f"one or two of: {_listed(table)}."
    )
  if options.num_texts not in (None, len(found)):
    raise Error(
      f"{table.source} has {len(found)} text(s) a row ({', '.join(found)}), but the model is "
      f"trained on {options.num_texts}. Give another file, or set data.text_columns."
    )
  return found


def _guess_texts(table: Table, options: Options) -> list[str]:
  if table.named:
    for names in (*_PAIRS, *([name] for name in _SINGLES)):
      keys = [key for name in names if (key := table.columns.key(name))]
      if len(keys) == len(names) >= (options.num_texts or 1):
        return keys
  taken = {table.columns.key(name) for name in (*CLASS_NAMES, *SCORE_NAMES, *ID_NAMES)}
  if options.label_column is not None and options.labelled:
    taken.add(asked_for(table, "data.label_column", options.label_column))
  if len(table.columns) == 1:
    return list(table.columns)
  scores = {key: _wordiness(_sample(table, key)) for key in table.columns if key not in taken}
  best = max(scores.values(), default=0)
  return [key for key, score in scores.items() if score > 1.5 or score == best > 0]


def _candidates(table: Table, keys: list[str], numeric: bool) -> list[str]:
  """The columns whose content is most like a label's."""
  ranks = {}
  for key in keys:
    values = _sample(table, key)
    filled = [value for value in values if value not in (None, "")]
    numbers = [number for value in filled if (number := as_number(value)) is not None]
    is_numeric, distinct = len(numbers) > 0.9 * len(filled), len(set(map(str, filled)))
    has_fractions = any(not number.is_integer() for number in numbers)
    is_index = distinct == len(filled) > 5 and not has_fractions
    if len(filled) > len(values) / 2 and not is_index and (is_numeric or not numeric):
      ranks[key] = (distinct > 1, has_fractions == numeric, is_numeric and len({*numbers}) <= 2)
  return [key for key, rank in ranks.items() if rank == max(ranks.values())]


def label_column(table: Table, options: Options, texts: Sequence[str], numeric: bool) -> str:
  if options.label_column is not None:
    key = asked_for(table, "data.label_column", options.label_column)
    if key in texts:
      raise Error(f"Column {key} of {table.source} is both a text and the label. Choose another.")
    return key
  if usual := _usual(table, [options.usual_label_column]):
    return usual[0]
  names = SCORE_NAMES if numeric else (*CLASS_NAMES, "score", "rating", "answer")
  if table.named and (named := table.columns.key(*names)) and named not in texts:
    return named
  ids = {table.columns.key(name) for name in ID_NAMES}
  found = _candidates(table, [k for k in table.columns if k not in (*texts, *ids)], numeric)
  if not found:
    raise NoLabels(
      f"{table.source} has no column of {'numbers' if numeric else 'labels'} beside its text (it "
      f"has: {_listed(table)}). Set data.label_column; for an unlabelled file, use plmx predict."
    )
  if len(found) > 1:
    raise Error(
      f"{table.source} is ambiguous: any of the columns {', '.join(found)} could be the label. Set "
      "data.label_column to one."
    )
  return found[0]
