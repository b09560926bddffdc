"""The `plmx` command. Each module in `commands` is one subcommand, with `add_arguments` and `run`.

They import heavy packages inside `run`, so that `plmx --help` answers at once.
"""

import importlib
import pkgutil

import plmx
from plmx.cli import commands, common


def main(argv: list[str] | None = None) -> int:
  parser = common.Parser(
    prog="plmx",
    description="Text encoders in JAX.",
    epilog="To train: python -m plmx.main --config nezha_tiny",
  )
  parser.add_argument("--version", action="version", version=f"plmx {plmx.__version__}")
  subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
  for found in pkgutil.iter_modules(commands.__path__):
    command = importlib.import_module(f"{commands.__name__}.{found.name}")
    subparser = subcommands.add_parser(
      found.name, help=command.__doc__, description=command.__doc__
    )
    command.add_arguments(subparser)
    subparser.set_defaults(run=command.run)
  return common.execute(parser, argv)
