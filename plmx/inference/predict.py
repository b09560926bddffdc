"""Runs a fine-tuned model, for `model.predict`, `plmx predict` and `plmx evaluate`."""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from plmx import log, plugins
from plmx.config.validation import check_values
from plmx.data import tables
from plmx.data.knowledge.alignment import with_entities
from plmx.data.review import Review
from plmx.data.tables.records import Options
from plmx.data.task_files import Example
from plmx.data.task_rows import TaskRows
from plmx.data.text_files import is_pipe
from plmx.errors import Error
from plmx.files import PathLike
from plmx.inference.batching import batch_size, bucket_length
from plmx.interop.signature import matmul_precision
from plmx.models.heads import HeadedModel
from plmx.tasks.base import Batch, Tree
from plmx.tasks.finetuning.kind import Kind, Prediction
from plmx.tasks.kinds import FINE_TUNING

if TYPE_CHECKING:
  from plmx.inference.model import Model

_EXAMPLES_AT_ONCE = 20_000


def _kind_of(model: "Model", task: str | None) -> type[Kind]:
  head, source = model.head, model.saved.source
  name = task or head.task
  # A model's files must never name code to run, so only the caller can give `module:name`.
  if name is None or (task is None and plugins.is_custom(name)) or name == "pretrain":
    raise Error(
      f"{source} has no head for a task (its head is {head.kind}). For a language model, add "
      "`--task masked_lm`. For anything else, fine-tune it first, as in "
      f"python -m plmx.main --config finetune:classify --config.init_from={source}"
    )
  kind = plugins.load("The task", name, FINE_TUNING)
  if head.kind not in kind.head_kinds:
    raise Error(
      f"The task {name} needs a {' or '.join(kind.head_kinds)} head, but that of {source} is "
      f"{head.kind}. Leave out --task, or fine-tune the model for it."
    )
  return kind


def refuse_unused(changes: Iterable[str], used: Sequence[str], task: str) -> None:
  """`changes` and `used` are dotted keys, whose last word names a flag."""
  if unused := [key for key in changes if key not in used]:
    raise Error(f"--{unused[0].partition('.')[2]} means nothing to {task}. Leave it out.")


class Predictor:
  """`changes` replace settings that the model was saved with, by their dotted keys."""

  def __init__(
    self, model: "Model", task: str | None = None, changes: Mapping[str, Any] | None = None
  ) -> None:
    kind = _kind_of(model, task)
    changes = changes or {}
    refuse_unused(changes, ("data.seq_len", *kind.saved_options), kind.name)
    usual = min(kind.usual_length, model.config.max_length or kind.usual_length)
    options = {"seq_len": usual, **model.head.options}
    options |= {key.partition(".")[2]: value for key, value in changes.items()}
    keys = {key.partition(".")[2]: key for key in ("data.seq_len", *kind.saved_options)}
    check_values({key: options[name] for name, key in keys.items() if name in options})
    options["seq_len"] = options["seq_len"] or model.head.options.get("seq_len", usual)
    model.config.check_length(options["seq_len"])
    self.kind = kind(model.tokenizer, dataclasses.replace(model.head, options=options))
    self._model = model
    self._knowledge = model.saved.knowledge
    if model.config.entities and not self._knowledge:
      log.warn(f"{model.saved.source} has an entity stream but no vectors, so it sees only text.")
    self._forward = jax.jit(functools.partial(_forward, self.kind, model.module))

  def reading(self, options: Options, labelled: bool) -> Options:
    """`options`, with what the model knows of its input."""
    known = self.kind.options
    return dataclasses.replace(
      options,
      labelled=labelled,
      labels=self.kind.head.labels,
      units=known.get("units"),
      num_texts=known.get("num_texts"),
      usual_text_columns=known.get("text_columns"),
      usual_label_column=known.get("label_column"),
    )

  def _run(self, rows: TaskRows) -> Tree:
    """Each row's reduced outputs, in the rows' order."""
    sequences = int(np.prod(rows.spans.starts.shape[1:-1]))
    parts = []
    for length, group in itertools.groupby(
      rows.by_length, lambda row: bucket_length(int(rows.lengths[row]), self.kind.length)
    ):
      numbers = np.array(list(group))
      size = batch_size(length * sequences, len(numbers))
      for start in range(0, len(numbers), size):
        chosen = numbers[start : start + size]
        reduced = self._forward(self._model.params, rows.batch(np.resize(chosen, size), length))
        parts.append(jax.tree.map(operator.itemgetter(slice(len(chosen))), jax.device_get(reduced)))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[np.argsort(rows.by_length)], *parts)

  def outputs(self, examples: Sequence[Any]) -> Tree:
    """What the kind's predictions are made from, for each row."""
    return self._run(with_entities(self.kind.encode(examples), self._knowledge, "the input"))

  def predict(self, examples: Sequence[Any]) -> Iterator[Prediction]:
    for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
      some = examples[start : start + _EXAMPLES_AT_ONCE]
      rows = with_entities(self.kind.encode(some), self._knowledge, "the input")
      self.kind.tokenizer.check_known(rows.pieces.ids, "the input", refuse=False)
      for example, said in zip(some, self.kind.predict(some, rows, self._run(rows)), strict=True):
        yield said if example.id is None else {"id": example.id, **said}

  def predict_records(self, records: Iterable[Any]) -> list[Prediction]:
    if hasattr(records, "columns") and hasattr(records, "to_dict"):
      records = records.to_dict("records")  # A data frame would iterate over its column names.
    table = tables.table_of(records)
    if not table.records:
      return []
    return list(self.predict(self.kind.examples(table, self.reading(Options(), labelled=False))))

  def _golds(self, path: PathLike, options: Options) -> dict[tuple, Any]:
    """By each example's `_key`. A pipe has none, nor has a file that `evaluate` would refuse."""
    if is_pipe(path):
      return {}
    with log.silenced(), contextlib.suppress(Error):
      examples = self.kind.read(path, self.reading(options, labelled=True))
      return {_key(example): self.kind.gold(example) for example in examples}
    return {}

  def predict_file(self, path: PathLike, options: Options) -> Iterator[Prediction]:
    examples = self.kind.read(path, self.reading(options, labelled=False))
    golds = self._golds(path, options)
    for example, said in zip(examples, self.predict(examples), strict=True):
      gold = {"gold": golds[_key(example)]} if _key(example) in golds else {}
      yield {"line": example.line, **said, **gold}

  def evaluate_file(self, path: PathLike, options: Options) -> tuple[dict[str, float], Review]:
    if not (examples := self.kind.read(path, self.reading(options, labelled=True))):
      raise Error(f"{path} has no labelled example. Give a file that does.")
    rows = with_entities(self.kind.encode(examples), self._knowledge, str(path))
    self.kind.tokenizer.check_known(rows.pieces.ids, str(path))
    reduced = self._run(rows)
    scores = {"examples": len(examples), **self.kind.score(examples, rows, reduced)}
    return scores, self.kind.review(examples, rows, reduced)


def _key(example: Example) -> tuple:
  return example.line, str(example.id), example.inputs


def _forward(kind: Kind, module: HeadedModel, params: Tree, batch: Batch) -> Tree:
  with matmul_precision(module.config):
    return kind.postprocess(kind.apply(module, params, batch, None), batch)
