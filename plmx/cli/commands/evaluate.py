"""Score a model on a labelled file."""

import argparse
import functools
from typing import Any

from plmx.cli import task_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
  task_flags.add_arguments(parser)
  parser.add_argument("--pooling", metavar="P", help="for a task that scores embeddings")


def run(arguments: argparse.Namespace) -> Any:
  from plmx.inference import scorers
  from plmx.inference.model import load

  request = scorers.Request(
    source=arguments.model,
    load=functools.cache(lambda: load(arguments.model, attention=arguments.attention)),
    data=arguments.data,
    options=task_flags.options(arguments),
    changes=task_flags.changes(arguments),
    pooling=arguments.pooling,
  )
  return scorers.evaluate(arguments.task, request)
