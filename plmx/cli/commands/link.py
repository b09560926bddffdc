"""Add mentions of entities to raw text, and write it as JSON Lines for `plmx prepare`."""

import argparse
from pathlib import Path
from typing import Any

from plmx.cli.commands import prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
  prepare.add_input_arguments(parser, "FILE", "a new file")
  parser.add_argument("--anchors", required=True, metavar="DIR", help="from `plmx anchors`")
  parser.add_argument(
    "--threshold", type=float, metavar="X", help="the score to beat (default: the dictionary's)"
  )


def run(arguments: argparse.Namespace) -> Any:
  from plmx.data.knowledge.linker import Dictionary
  from plmx.data_pipelines.anchors import link_documents

  linker = Dictionary(Path(arguments.anchors)).linker(arguments.threshold)
  return link_documents(linker, **prepare.input_options(arguments))
