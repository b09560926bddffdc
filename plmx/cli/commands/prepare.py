"""Tokenize raw text once, into a corpus that every method and length can train on."""

import argparse
from typing import Any

from plmx.cli.common import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    "inputs", nargs="+", metavar="INPUT", help="files, folders or globs of plain text or JSON Lines"
  )
  parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
  parser.add_argument(
    "--tokenizer", help="a vocabulary file, a folder or a Hugging Face id (default: train one)"
  )
  parser.add_argument(
    "--workers", type=positive, default=1, metavar="N", help="processes (default: 1)"
  )
  parser.add_argument(
    "--documents",
    choices=("auto", "file", "block", "line"),
    default="auto",
    help="what one document of plain text is; a block ends at a blank line",
  )


def run(arguments: argparse.Namespace) -> Any:
  from plmx.data.tokenizer_files import load_tokenizer
  from plmx.data_pipelines.prepare import prepare

  return prepare(
    arguments.inputs,
    arguments.output,
    tokenizer=load_tokenizer(arguments.tokenizer) if arguments.tokenizer else None,
    workers=arguments.workers,
    documents=arguments.documents,
  )
