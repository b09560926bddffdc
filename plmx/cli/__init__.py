"""The `plmx` command. Heavy packages are imported where they are used, to keep `--help` quick."""

import plmx
from plmx.cli import common, data, inference, launch, training

# The function that adds a command's flags, and the one that runs it, whose docstring is its help.
COMMANDS = {
  "prepare": (data.add_prepare_flags, data.run_prepare),
  "tokenizer": (data.add_tokenizer_flags, data.run_tokenizer),
  "wikidata": (data.add_wikidata_flags, data.run_wikidata),
  "anchors": (data.add_anchors_flags, data.run_anchors),
  "link": (data.add_link_flags, data.run_link),
  "inspect": (training.add_inspect_flags, training.run_inspect),
  "bench": (training.add_bench_flags, training.run_bench),
  "plan": (training.add_plan_flags, training.run_plan),
  "sweep": (training.add_sweep_flags, training.run_sweep),
  "compare": (training.add_compare_flags, training.run_compare),
  "report": (training.add_report_flags, training.run_report),
  "launch": (launch.add_launch_flags, launch.run_launch),
  "predict": (inference.add_predict_flags, inference.run_predict),
  "evaluate": (inference.add_evaluate_flags, inference.run_evaluate),
  "embed": (inference.add_embed_flags, inference.run_embed),
  "mine": (inference.add_mine_flags, inference.run_mine),
  "export": (inference.add_export_flags, inference.run_export),
}


def main(argv: list[str] | None = None) -> int:
  parser = common.Parser(
    prog="plmx",
    description="Text encoders in JAX.",
    epilog="To train: python -m plmx.main --config nezha_tiny",
  )
  parser.add_argument("--version", action="version", version=f"plmx {plmx.__version__}")
  subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
  for name, (add_flags, run) in COMMANDS.items():
    subparser = subcommands.add_parser(name, help=run.__doc__, description=run.__doc__)
    add_flags(subparser)
    subparser.set_defaults(run=run)
  return common.execute(parser, argv)
