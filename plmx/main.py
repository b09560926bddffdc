"""Runs an experiment. The same command again resumes it."""

import argparse
import sys
from pathlib import Path
from typing import Any

import plmx
from plmx.cli import common


def _run(arguments: argparse.Namespace) -> Any:
  from plmx.config.loading import experiment_name

  workdir = arguments.workdir or Path("runs", experiment_name(arguments.config))
  return plmx.run(common.load_config(arguments), workdir)


def main(argv: list[str] | None = None) -> int:
  parser = common.Parser(prog="python -m plmx.main", description=__doc__)
  common.add_config_arguments(parser)
  parser.add_argument("--workdir", help="the run folder (default: runs/<experiment name>)")
  parser.set_defaults(run=_run)
  return common.execute(parser, argv)


if __name__ == "__main__":
  sys.exit(main())
