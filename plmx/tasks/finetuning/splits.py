"""From the `data.*` settings to the examples that a run trains, chooses and is tested on."""

import dataclasses
from typing import Any, NamedTuple

from plmx import log
from plmx.data.task_files import splits, tables
from plmx.data.task_files.records import NoLabels, Options
from plmx.data_pipelines import sample
from plmx.errors import Error
from plmx.tasks.finetuning.kind import Kind

_OPTIONS = ("format", "encoding", "header", "text_columns", "label_column")


class Splits(NamedTuple):
  whole: list[Any]  # The training file, from which the labels come.
  train: list[Any]
  dev: list[Any]
  test: list[Any]


def reading_options(data: Any) -> Options:
  return Options(**{name: data.get(name) for name in _OPTIONS})


def _read_sample(kind: type[Kind]) -> list[Any]:
  sample.announce(
    "a toy task made by rule from Python's docstrings.",
    "It shows that plmx runs; its scores say nothing about a model or about this recipe.",
    "For your own task, add --config.data.path=FILE",
  )
  return kind.examples(tables.table_of(kind.sample(), "The built-in sample"), Options())


def _read(kind: type[Kind], data: Any) -> tuple[list[Any], list[Any], list[Any]]:
  if data.path is None:
    if data.eval_path or data.test_path:
      raise Error("data.eval_path or data.test_path is set, but data.path is not. Set it too.")
    return _read_sample(kind), [], []
  options = reading_options(data)
  sources = splits.find_sources(data.path, data.eval_path, data.test_path)
  train = kind.read(sources.train, options)
  if train and hasattr(train[0], "texts"):
    options = dataclasses.replace(options, num_texts=len(train[0].texts))
  dev, test = kind.read(sources.dev, options) if sources.dev else [], []
  try:
    test = kind.read(sources.test, options) if sources.test else []
  except NoLabels:
    if data.test_path:
      raise
    log.info(f"{sources.test} has no labels, so it is not scored. plmx predict can label it.")
  return train, dev, test


def _split(examples: list[Any], fraction: float, seed: int, setting: str) -> tuple[list, list]:
  rest, taken = splits.split_off(examples, fraction, seed)
  if not taken:
    raise Error(
      f"The data has only one distinct example or passage, so none can be held out. Add more, or "
      f"set {setting}."
    )
  log.info(
    f"{setting} is unset, so {len(taken):,} of {len(examples):,} examples are held out for it."
  )
  return rest, taken


def load_splits(kind: type[Kind], data: Any) -> Splits:
  whole, dev, test = _read(kind, data)
  train, held_out = whole, {example.inputs for example in (*dev, *test)}
  if shared := [example for example in train if example.inputs in held_out]:
    found = f"{len(shared):,} training example(s) are also among the dev or test examples"
    if data.drop_overlap:
      train = [example for example in train if example.inputs not in held_out]
      log.info(f"{found}, and are left out of training.")
    else:
      log.warn(f"{found}; the first is {shared[0].place}. data.drop_overlap leaves them out.")
  if not train:
    raise Error(f"{data.path} leaves no example to train on. Give separate training and dev files.")
  if not dev:
    train, dev = _split(train, data.eval_fraction, data.split_seed, "data.eval_path")
  if not test and data.test_fraction:
    dev, test = _split(dev, data.test_fraction, data.split_seed + 1, "data.test_path")
  if data.train_fraction < 1:
    total, train = len(train), splits.sample(train, data.train_fraction, data.split_seed)
    log.info(f"data.train_fraction keeps {len(train):,} of {total:,} training examples.")
  return Splits(whole, train, dev, test)
