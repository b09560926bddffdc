"""Run an experiment for several seeds and settings. The same command again resumes."""

import argparse
from pathlib import Path
from typing import Any

from plmx.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
  common.add_config_arguments(parser)
  parser.add_argument("--workdir", help="a folder for the runs (default: runs/<experiment>_sweep)")
  parser.add_argument(
    "--seeds",
    type=common.positive,
    default=3,
    metavar="N",
    help="runs of each setting, counting up from `seed` (default: 3)",
  )
  parser.add_argument(
    "--grid",
    action="append",
    default=[],
    metavar="KEY=A,B,...",
    help="values of one setting; with several, every combination runs",
  )


def run(arguments: argparse.Namespace) -> Any:
  from plmx.config.loading import experiment_name
  from plmx.train.sweep import sweep

  workdir = Path(arguments.workdir or f"runs/{experiment_name(arguments.config)}_sweep")
  return sweep(common.load_config(arguments), arguments.grid, arguments.seeds, workdir)
