"""What all commands share: config flags, JSON results and exit statuses."""

import argparse
import functools
import io
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from plmx import files, log
from plmx.config.defaults import Config
from plmx.config.flags import apply_flags, positive, split
from plmx.config.loading import get_config
from plmx.errors import Error


class Parser(argparse.ArgumentParser):
  # An abbreviation that works today would break when a later flag shares its start.
  __init__: Any = functools.partialmethod(argparse.ArgumentParser.__init__, allow_abbrev=False)


def add_config_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
  parser.add_argument(
    "--config",
    required=required,
    metavar="FILE[:VARIANT]",
    help="an experiment file, or the name of a shipped one; --config.KEY=VALUE changes a setting",
  )


def add_encoding_argument(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    "--encoding",
    metavar="NAME",
    help="of text with no byte-order mark, such as cp949 or gb18030 (default: utf-8)",
  )


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
  group = parser.add_argument_group(
    "several hosts; on a TPU VM or under srun, these are not needed"
  )
  group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
  group.add_argument("--num_processes", type=positive, metavar="N")
  group.add_argument("--process_id", type=int, metavar="I", help="from 0 to N - 1")


def join_cluster(arguments: argparse.Namespace) -> None:
  from plmx import hosts

  if hosts.join(arguments.coordinator, arguments.num_processes, arguments.process_id):
    arguments.leave = hosts.leave


def load_config(arguments: argparse.Namespace) -> Config:
  return changed_experiment(arguments.config, arguments.overrides)


def own_and_later(flags: list[str]) -> tuple[list[str], list[str]]:
  """The settings of a first experiment, and those written --then.KEY=VALUE, of one after it."""
  own = [flag for flag in flags if not flag.startswith("--then.")]
  return own, [flag.replace("--then.", "--config.", 1) for flag in flags if flag not in own]


def changed_experiment(experiment: str, flags: list[str]) -> Config:
  config = get_config(experiment)
  apply_flags(config, flags)
  return config


def execute(parser: argparse.ArgumentParser, argv: list[str] | None) -> int:
  """Calls the chosen `run`, and returns the exit status."""
  # argparse would take a setting's value for a positional argument.
  own, overrides = split(sys.argv[1:] if argv is None else argv)
  arguments, unknown = parser.parse_known_args(own)
  overrides = unknown + overrides
  if overrides and "config" not in arguments:
    parser.error(f"unrecognized arguments: {' '.join(overrides)}")
  arguments.overrides, arguments.leave = overrides, None
  try:
    status = _print_result(arguments)
  except Exception:
    if not arguments.leave:
      raise
    traceback.print_exc()
    status = 1
  return arguments.leave(status) if arguments.leave else status


def _print_result(arguments: argparse.Namespace) -> int:
  """As JSON: an iterator gives a line an item."""
  if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(encoding="utf-8")  # JSON is, whatever the locale.
  try:
    result = arguments.run(arguments)
    for item in result if isinstance(result, Iterator) else [result]:
      print(files.to_json(item))
    sys.stdout.flush()
  except Error as error:
    log.error(str(error))
    return error.exit_status
  except KeyboardInterrupt:
    return 130
  except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
  return 0
