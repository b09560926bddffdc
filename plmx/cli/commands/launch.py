"""Start, watch or stop a run on Cloud TPUs, on a Slurm cluster or through SkyPilot."""

import argparse
import importlib
import os
import pkgutil
from typing import Any

from plmx import storage
from plmx.cli import common
from plmx.errors import Error
from plmx.launch import targets

_ACTIONS = ("start", "status", "logs", "stop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
  choices = parser.add_subparsers(required=True, metavar="TARGET")
  for found in pkgutil.iter_modules(targets.__path__):
    target = importlib.import_module(f"{targets.__name__}.{found.name}")
    own = choices.add_parser(found.name, help=target.__doc__, description=target.__doc__)
    own.add_argument("action", nargs="?", choices=_ACTIONS, default="start")
    common.add_config_arguments(own, required=False)
    own.add_argument("--workdir", help="the run folder, by which the job is known")
    own.add_argument("--dry_run", action="store_true", help="print what would run, and stop")
    target.add_arguments(own)
    own.set_defaults(target=target)


def run(arguments: argparse.Namespace) -> Any:
  from plmx.config.loading import experiment_name
  from plmx.launch.job import Job

  if not arguments.config and (arguments.action == "start" or not arguments.workdir):
    raise Error("Give --config to start a job, and --workdir to ask about one or stop it.")
  workdir = arguments.workdir or f"runs/{experiment_name(arguments.config)}"
  workdir = workdir.rstrip("/") if storage.is_remote(workdir) else os.path.abspath(workdir)
  if arguments.action == "start":
    config = common.load_config(arguments)
    job = Job(config, arguments.config, arguments.overrides, workdir, arguments.dry_run)
    order = arguments.target.start(job, arguments)
  else:
    order = getattr(arguments.target, arguments.action)(workdir, arguments)
  return order.show() if arguments.dry_run else order.carry_out()
