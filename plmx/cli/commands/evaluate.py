"""Score a model on a labelled file."""

import argparse
import functools
from typing import Any

from plmx.cli import task_flags
from plmx.config.keys.contrastive import POOLINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
  task_flags.add_arguments(parser)
  embeddings = parser.add_argument_group("for the tasks sts and retrieval, which score embeddings")
  embeddings.add_argument("--pooling", choices=POOLINGS, help="default: the model's, or else mean")
  embeddings.add_argument("--captions", metavar="FILE", help="COCO's captions, if --data is CxC")
  embeddings.add_argument("--report", metavar="X.html", help="also write the scores and their plot")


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
    captions=arguments.captions,
    report=arguments.report,
  )
  return scorers.evaluate(arguments.task, request)
