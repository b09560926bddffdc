"""The flags that `plmx evaluate` and `plmx predict` share."""

import argparse
from typing import Any

from plmx.cli import common
from plmx.config.keys.finetuning import FORMATS

_BOOLEANS = {"true": True, "false": False}
_CARRIED = (
  *(("data.seq_len", int), ("data.window_step", int), ("data.window_overlap", int)),
  *(("task.null_label", str), ("task.null_threshold", float), ("task.max_answer_tokens", int)),
  ("task.answer_rules", str),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
  common.add_model_arguments(parser)
  parser.add_argument("--data", required=True, metavar="FILE", help="or tfds://NAME@SPLIT")
  parser.add_argument("--task", metavar="KIND", help="default: the model's own")
  reading = parser.add_argument_group("the file (default: worked out from it)")
  reading.add_argument("--format", choices=FORMATS)
  reading.add_argument("--encoding")
  reading.add_argument("--header", type=str.lower, choices=_BOOLEANS)
  reading.add_argument("--text_columns", metavar="A[,B]", help="by name, or by number from 1")
  reading.add_argument("--label_column", metavar="C")
  carried = parser.add_argument_group("settings of docs/config.md (default: the model's own)")
  for key, kind in _CARRIED:
    carried.add_argument(f"--{key.partition('.')[2]}", dest=key, type=kind, metavar="X", help=key)


def options(arguments: argparse.Namespace) -> Any:
  from plmx.data.task_files.records import Options

  return Options(
    format=arguments.format,
    encoding=arguments.encoding,
    header=_BOOLEANS.get(arguments.header),
    text_columns=arguments.text_columns and arguments.text_columns.split(","),
    label_column=arguments.label_column,
  )


def changes(arguments: argparse.Namespace) -> dict[str, Any]:
  return {key: value for key, _ in _CARRIED if (value := getattr(arguments, key)) is not None}
