"""Write a vector for each line of a text file, as a NumPy array."""

import argparse
from pathlib import Path
from typing import Any

from plmx.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
  common.add_model_arguments(parser)
  parser.add_argument("--data", required=True, metavar="FILE", help="one text on each line")
  parser.add_argument("--output", required=True, metavar="X.npy", help="a new file")
  parser.add_argument(
    "--pooling",
    choices=("cls", "mean", "first_last_mean", "embedding_last_mean"),
    help="default: the model's own, or else mean",
  )


def run(arguments: argparse.Namespace) -> Any:
  from plmx.inference.embed_file import embed_file

  data, output = Path(arguments.data), Path(arguments.output)
  return embed_file(arguments.model, data, output, arguments.pooling, arguments.attention)
