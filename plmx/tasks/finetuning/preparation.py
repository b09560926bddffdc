"""From a task's files to its head and its rows. All of it can be stored, for the next start."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from plmx import log
from plmx.checkpoints.label_layer import labels_to_keep
from plmx.config.defaults import Config
from plmx.config.flat import to_plain
from plmx.data.tables.records import listed
from plmx.data.task_rows import TaskRows
from plmx.data.tokenizers import Tokenizer
from plmx.models.heads import TRAINED_HERE, Head
from plmx.tasks.finetuning.kind import Kind
from plmx.tasks.finetuning.splits import Splits, load_splits
from plmx.tasks.text import new_tokenizer

_ALWAYS_SAVED = ("data.seq_len", "data.text_columns", "data.label_column")


class Start(NamedTuple):
  """What preparing depends on, beside the files and the `data`, `task` and `model` settings."""

  kind: type[Kind]
  tokenizer: Tokenizer | None  # None leaves it to the data.
  head: Head  # That of `init_from`.
  links_entities: bool


class Encoded(NamedTuple):
  examples: Sequence[Any]  # Empty for training, which needs only the rows.
  rows: TaskRows
  num_examples: int
  fingerprint: str


class Prepared(NamedTuple):
  plain_tokenizer: Tokenizer  # Without the tokens that the kind adds.
  kind: Kind
  train: Encoded
  dev: Encoded
  test: Encoded | None


def _new_head(config: Config, start: Start, splits: Splits, tokenizer: Tokenizer) -> Head:
  kind, before = start.kind, start.head
  head = kind.new_head(config, splits.whole, tokenizer)
  measured = kind.measure(config, splits.train, tokenizer, before)
  keys = (*_ALWAYS_SAVED, *kind.saved_options)
  saved = {key.partition(".")[2]: to_plain(config[key]) for key in keys}
  labels = head.labels if config.data.labels else labels_to_keep(before, head)
  if len(labels) > len(head.labels):
    log.info("The trained head also has labels that the data lacks. data.labels leaves them out.")
  if len(labels) > 1:
    log.info(f"{len(labels)} labels: {listed(labels)}.")
  options = {**saved, **head.options, **measured, TRAINED_HERE: True}
  return dataclasses.replace(head, labels=labels, options=options)


def prepare(config: Config, start: Start) -> Prepared:
  splits = load_splits(start.kind, config, start.tokenizer)
  plain = start.tokenizer or new_tokenizer(config, splits.train)
  tokenizer = start.kind.extended(config, plain)
  kind = start.kind(tokenizer, _new_head(config, start, splits, tokenizer))

  def encode(examples: list[Any], name: str, training: bool = False) -> Encoded:
    examples, digest = kind.prepare(config, examples, training), hashlib.sha256()
    rows = kind.encode(examples)
    tokenizer.check_known(rows.pieces.ids, name)
    for example in examples:
      digest.update(repr(example).encode())
    if training and not start.links_entities:
      rows = dataclasses.replace(rows, pieces=rows.pieces._replace(texts=(), links=()))
    return Encoded(() if training else examples, rows, len(examples), digest.hexdigest())

  train = encode(splits.train, "the training examples", training=True)
  dev = encode(splits.dev, "the dev examples")
  test = encode(splits.test, "the test examples") if splits.test else None
  return Prepared(plain, kind, train, dev, test)
