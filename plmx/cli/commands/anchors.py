"""Build the dictionary that finds entities in text, from linked documents or a table of names."""

import argparse
from typing import Any

from plmx.cli.commands import prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
  prepare.add_input_arguments(parser)
  parser.add_argument(
    "--names", action="store_true", help="the inputs are tables with a name and its id a line"
  )


def run(arguments: argparse.Namespace) -> Any:
  from plmx.data_pipelines.anchors import build_dictionary

  return build_dictionary(**prepare.input_options(arguments), names=arguments.names)
