"""Show the first training rows of an experiment, decoded, with their masks and labels."""

import argparse
from typing import Any

from plmx.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
  common.add_config_arguments(parser)
  parser.add_argument("--rows", type=common.positive, default=4, metavar="N", help="default: 4")


def run(arguments: argparse.Namespace) -> Any:
  import numpy as np

  from plmx.train.trainer import make_task

  task, _ = make_task(common.load_config(arguments))
  batch_size = task.config.batch_size
  for step, done in enumerate(range(0, arguments.rows, batch_size)):
    yield from task.describe(task.batch(step, np.arange(min(batch_size, arguments.rows - done))))
