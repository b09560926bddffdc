"""Train a WordPiece, BPE or unigram vocabulary on a seeded sample of raw text."""

import argparse
from typing import Any

from plmx.cli.common import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument("inputs", nargs="+", metavar="INPUT")
  parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
  parser.add_argument("--kind", choices=("wordpiece", "bpe", "unigram"), default="wordpiece")
  parser.add_argument("--vocab_size", type=positive, default=30_000, metavar="N")


def run(arguments: argparse.Namespace) -> Any:
  from plmx.data_pipelines.prepare import train_tokenizer

  return train_tokenizer(
    arguments.inputs, arguments.output, kind=arguments.kind, vocab_size=arguments.vocab_size
  )
