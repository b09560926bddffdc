"""Extractive question answering. A long passage is read in windows, and the best span wins."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from plmx import log
from plmx.config.defaults import Config
from plmx.data.layout import Spans
from plmx.data.review import Line, Mark, Mistake, Review, worst_of
from plmx.data.tables.records import warn_of
from plmx.data.task_files import questions
from plmx.data.task_files.questions import Question, add_distractors
from plmx.data.task_rows import Pieces, TaskRows, tokenize, windows
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.models.heads import Head, HeadedModel, Outputs
from plmx.models.layers import RowKeys
from plmx.tasks import teacher
from plmx.tasks.base import Batch, Tree
from plmx.tasks.finetuning import answer_metrics, sample, span_heads
from plmx.tasks.finetuning.kind import Kind, Prediction
from plmx.tasks.text import tokens_of

_NOWHERE = -2  # No token's source; special tokens have -1.
_HEADS = {"independent": "span", "conditional": "conditional_span"}
_USUAL_LIMIT, _DENSE_LIMIT = 30, 64  # On an answer's tokens.
_NO_ANSWER = {"answer": "", "start": None, "end": None, "score": 0.0}


def _class_token_is_last(tokenizer: Tokenizer) -> bool:
  """Then the passage comes first, so that the question lies beside the class token."""
  return not tokenizer.layout(2).class_token_is_first


def _answer_tokens(example: Question, pieces: Pieces, start: int, stop: int) -> tuple[int, int]:
  """The first and last of the passage's tokens that overlap the answer."""
  if example.span is None:
    return _NOWHERE, _NOWHERE
  offsets = pieces.offsets[start:stop]
  inside = np.flatnonzero((offsets[:, 1] > example.span[0]) & (offsets[:, 0] < example.span[1]))
  return (start + inside[0], start + inside[-1]) if len(inside) else (_NOWHERE, _NOWHERE)


def _usual_limit(passage: str) -> int:
  return _DENSE_LIMIT if answer_metrics.is_dense(passage) else _USUAL_LIMIT


def _within(batch: Batch, name: str) -> Bool[Array, "B L"]:
  return (batch[name][:, :1] <= batch["sources"]) & (batch["sources"] < batch[name][:, 1:])


def _gold_positions(batch: Batch) -> Int[Array, "B 2"]:
  """A window that lacks the whole answer points at the class token."""
  is_gold = batch["sources"][:, None] == batch["targets"][..., None]
  return jnp.where(is_gold.any(-1), is_gold.argmax(-1), batch["class_positions"][:, None])


def _compared(example: Question, gold: Sequence[str], said: Prediction) -> list[Line]:
  marks = []
  if example.span:
    start, end = map(example.in_given_context, example.span)
    marks.append(Mark(start, end, "gold"))
  if said["answer"]:
    marks.append(Mark(said["start"], said["end"], "model", is_wrong=True))
  return [
    Line("Question", example.question),
    Line("Gold", " | ".join(gold) or "(no answer)"),
    Line("Model", said["answer"] or "(no answer)"),
    Line("Passage", example.given_context or example.context, marks),
  ]


class Span(Kind):
  name = "span"
  head_kinds = tuple(_HEADS.values())
  metrics = ("f1", "exact_match")
  saved_options = {
    "data.window_step": None,
    "data.window_overlap": None,
    "task.max_question_tokens": None,
    "task.max_answer_tokens": None,
    "task.null_threshold": None,
    "task.answer_rules": "auto",
  }
  usual_length = training_length = 384
  examples = staticmethod(questions.from_table)
  sample = staticmethod(sample.questions)

  @classmethod
  def inherit(cls, config: Config, before: Head) -> None:
    if config.task.span_head == "auto":
      names = {kind: name for name, kind in _HEADS.items()}
      config.task.span_head = names.get(before.kind, "auto")

  @classmethod
  def measure(
    cls, config: Config, trained: Sequence[Question], tokenizer: Tokenizer, before: Head
  ) -> dict[str, Any]:
    """The model must be able to give every answer that it is trained to give."""
    if config.task.max_answer_tokens is not None:
      return {}
    passages = tokenize(tokenizer, [example.context for example in trained])
    ends = np.array(
      [
        _answer_tokens(example, passages, start, stop)
        for example, start, stop in zip(trained, passages.starts, passages.stops, strict=True)
      ]
    )
    usual = before.options.get("max_answer_tokens") or 0
    usual = max(usual, *map(_usual_limit, set(passages.texts)))
    limit = max(usual, int((ends[:, 1] - ends[:, 0]).max()) + 1)
    log.info(f"Answers may have up to {limit} tokens (task.max_answer_tokens).")
    return {"max_answer_tokens": limit}

  @classmethod
  def new_head(cls, config: Config, examples: Sequence[Question], tokenizer: Tokenizer) -> Head:
    task, is_last = config.task, _class_token_is_last(tokenizer)
    if task.span_head == "auto":
      task.span_head = "conditional" if is_last else "independent"
    if task.span_head == "conditional" and not is_last:
      raise Error(
        "task.span_head is conditional, which needs XLNet's rows, with the class token last. Set "
        "task.span_head=independent."
      )
    if task.null_threshold is None and any(example.answers == () for example in examples):
      task.null_threshold = 0.0
    return Head(_HEADS[task.span_head], (), cls.name)

  def prepare(self, config: Config, examples: list[Question], training: bool) -> list[Question]:
    if training:
      lost = [example.place for example in examples if example.answers and not example.span]
      if len(lost) == len(examples):
        raise Error(f"No answer in {config.data.path} is in its passage, as an answer must be.")
      warn_of(lost, "question(s) have no answer in their passage, and are left out of training")
      examples = [example for example in examples if example.span or not example.answers]
    if config.data.distractors:
      examples = add_distractors(examples, config.data.distractors, config.data.split_seed)
    return examples

  def encode(self, examples: Sequence[Question]) -> TaskRows:
    layout, options, count = self.tokenizer.layout(2), self.options, len(examples)
    # Without the space, a question would share the tokens of a passage with the same text.
    asked = [f"{e.question} " if e.question == e.context else e.question for e in examples]
    pieces = tokenize(self.tokenizer, asked + [example.context for example in examples])
    room, lengths = self.room(layout, 2), (pieces.stops - pieces.starts)[:count]
    kept = np.minimum(lengths, min(options["max_question_tokens"] or room, room // 2))
    if cut := np.count_nonzero(kept < lengths):
      log.warn(f"{cut:,} of {count:,} questions are cut to their first {kept.max()} tokens.")
    table, split = [], []
    for n, example in enumerate(examples):
      start, stop = int(pieces.starts[count + n]), int(pieces.stops[count + n])
      first, last = _answer_tokens(example, pieces, start, stop)
      parts = windows(
        start, stop, room - kept[n], options["window_step"], options["window_overlap"]
      )
      holds = [part.start <= first and last < part.stop for part in parts]
      if first >= 0 and not any(holds):
        split.append(example.place)
      stops_before = [start, *(part.stop for part in parts)]
      for part, is_held, stop_before in zip(parts, holds, stops_before, strict=False):
        table.append((n, *part, stop_before, *((first, last) if is_held else (_NOWHERE,) * 2)))
    warn_of(split, "answer(s) lie whole in no window, so they will be missed. Raise the overlap")
    owners, *columns = np.array(table, np.int32).T
    limits = [options["max_answer_tokens"] or _usual_limit(e.context) for e in examples]
    by_row = {
      "most_tokens": np.array(limits, np.int32)[owners],
      "passage": np.stack(columns[:2], 1),
      "home": np.stack(columns[2:4], 1),
      "stop_before": columns[4],
      "targets": np.stack(columns[5:], 1),
    }
    question = np.stack([pieces.starts[owners], pieces.starts[owners] + kept[owners]], 1)
    segments = [question, by_row["passage"]]
    if _class_token_is_last(self.tokenizer):
      segments.reverse()
    return TaskRows(
      layout, pieces, Spans(*np.stack(segments, 1).transpose(2, 0, 1)), owners, by_row
    )

  def apply(self, module: HeadedModel, params: Tree, batch: Batch, keys: RowKeys) -> Outputs:
    may_start = _within(batch, "passage") & (batch["sources"] < batch["home"][:, 1:])
    is_class = jnp.arange(may_start.shape[1]) == batch["class_positions"][:, None]
    inputs = span_heads.SpanInputs(
      tokens_of(batch),
      batch["class_positions"],
      keys,
      allowed=_within(batch, "passage") | is_class,
      may_start=may_start,
      gold=_gold_positions(batch),
    )
    result: Any = module.apply({"params": params}, inputs, method=span_heads.RUN[self.head.kind])
    return result

  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    return outputs["loss"]

  def divergence(
    self, outputs: Outputs, taught: Outputs, batch: Batch, temperature: float
  ) -> Float[Array, "B"]:
    return teacher.divergence(outputs["bounds"], taught["bounds"], temperature).mean(1)

  def postprocess(self, outputs: Outputs, batch: Batch) -> Tree:
    """Each window's best span, as places in the pieces."""
    sources = batch["sources"]
    starts, ends = jnp.take_along_axis(sources, outputs["starts"], 1)[..., None], sources[:, None]
    home, passage = batch["home"][:, None], batch["passage"][:, None]
    # A span belongs to its start's home, unless that earlier window ends before the span does.
    is_ours = (starts >= home[..., :1]) | (ends >= batch["stop_before"][:, None, None])
    is_valid = is_ours & (starts >= passage[..., :1]) & (starts < home[..., 1:])
    is_valid &= (ends >= starts) & (ends < starts + batch["most_tokens"][:, None, None])
    is_valid &= ends < passage[..., 1:]
    span_scores = jnp.where(is_valid, outputs["span_scores"], -jnp.inf)
    best = span_scores.reshape(len(span_scores), -1).argmax(1)

    def at_best(x: Array) -> Array:
      return jnp.broadcast_to(x, span_scores.shape).reshape(len(best), -1)[
        jnp.arange(len(best)), best
      ]

    found = {
      "first": starts,
      "last": ends,
      "span_score": span_scores,
      "score": outputs["probabilities"],
    }
    return jax.tree.map(at_best, found) | {"null": outputs["null"]}

  def _best(self, examples: Sequence[Question], rows: TaskRows, reduced: Tree) -> list[Prediction]:
    """Each question's best span, and the margin by which the model prefers no answer."""
    best: list[Prediction] = []
    bounds = np.searchsorted(rows.owners, np.arange(len(examples) + 1))
    for example, start, stop in zip(examples, bounds, bounds[1:], strict=False):
      row = start + reduced["span_score"][start:stop].argmax()
      if reduced["span_score"][row] == -np.inf:
        best.append(_NO_ANSWER | {"null_margin": 0.0})
        continue
      begin = int(rows.pieces.offsets[reduced["first"][row], 0])
      text = example.context[begin : rows.pieces.offsets[reduced["last"][row], 1]]
      begin, text = begin + len(text) - len(text.lstrip()), text.strip()
      margin = reduced["null"][start:stop].min()
      margin -= reduced["span_score"][row] if self.head.kind == "span" else 0
      begin, end = map(example.in_given_context, (begin, begin + len(text)))
      where = {"answer": text, "start": begin, "end": end}
      best.append(where | {"score": float(reduced["score"][row]), "null_margin": float(margin)})
    return best

  def predict(
    self, examples: Sequence[Question], rows: TaskRows, reduced: Tree
  ) -> list[Prediction]:
    threshold, best = self.options["null_threshold"], self._best(examples, rows, reduced)
    if threshold is None:
      return [{key: value for key, value in one.items() if key != "null_margin"} for one in best]
    return [one | _NO_ANSWER if one["null_margin"] > threshold else one for one in best]

  def _rules(self, gold: Sequence[Sequence[str]]) -> answer_metrics.Rules:
    name = self.options["answer_rules"]
    return answer_metrics.RULES[answer_metrics.rules_for(gold) if name == "auto" else name]

  def score(self, examples: Sequence[Question], rows: TaskRows, reduced: Tree) -> dict[str, float]:
    gold, best = (
      [example.answers or () for example in examples],
      self._best(examples, rows, reduced),
    )
    rules, threshold = self._rules(gold), self.options["null_threshold"]
    scores = answer_metrics.question_scores([one["answer"] for one in best], gold, rules)
    more = {}
    if threshold is not None or not all(gold):
      margins = np.array([one["null_margin"] for one in best])
      silent = answer_metrics.question_scores([""] * len(gold), gold, rules)
      f1, tuned = answer_metrics.best_threshold(margins, scores[:, 1], silent[:, 1])
      more = {"best_f1": f1, "best_null_threshold": tuned}
      scores = np.where(margins[:, None] > (threshold or 0.0), silent, scores)
    return dict(zip(("exact_match", "f1"), scores.mean(0).tolist(), strict=True)) | more

  def gold(self, example: Question) -> list[str]:
    return list(dict.fromkeys(example.answers or ()))

  def review(self, examples: Sequence[Question], rows: TaskRows, reduced: Tree) -> Review:
    golds, best = list(map(self.gold, examples)), self._best(examples, rows, reduced)
    threshold = self.options["null_threshold"]
    if threshold is not None or not all(golds):
      best = [one | _NO_ANSWER if one["null_margin"] > (threshold or 0) else one for one in best]
    answers = [one["answer"] for one in best]
    f1s = answer_metrics.question_scores(answers, golds, self._rules(golds))[:, 1]
    mistakes = (
      Mistake((1 - f1) * (1 + one["score"]), example.place, _compared(example, gold, one))
      for example, gold, one, f1 in zip(examples, golds, best, f1s, strict=True)
      if f1 < 1
    )
    return Review(worst_of(mistakes), "with the lowest F1, and of which the model was surest")

  def target(self, row: Batch) -> dict[str, Any]:
    first, last = row["targets"]
    inside = (row["sources"] >= first) & (row["sources"] <= last)
    return {"answer": " ".join(self.tokenizer.pieces(row["ids"][inside]))}
