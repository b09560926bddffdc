"""Every GPU kernel against XLA in bfloat16: its difference, and its time both ways."""

import argparse
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from plmx.cli import common
from plmx.config.defaults import SIZES
from plmx.kernels import selection
from plmx.kernels.rowwise import RowKernels
from plmx.kernels.tiling import DEFAULT
from plmx.models import backends
from plmx.models.config import EncoderConfig

Result = dict[str, Any]
MODELS: dict[str, dict[str, Any]] = {
  "nezha": {"encoder": "nezha"},
  "bert": {"encoder": "bert"},
  "xlnet": {"encoder": "xlnet"},
  "nezha, unclipped": {"encoder": "nezha", "relative_clip": 0},
  "bert, no dropout": {"encoder": "bert", "attention_dropout": 0.0},
}
_ROWS: dict[str, dict[str, Any]] = {
  "gelu": {},
  "gelu_tanh": {"activation": "gelu_tanh"},
  "gated and pre-norm": {"mlp": "gated", "norm": "pre"},
}
_TUNED = ("nezha", "bert", "xlnet")
_TINY = {"num_layers": 1, "hidden_size": 16, "num_heads": 1, "mlp_size": 16}


def _config(model: str, tiny: bool) -> EncoderConfig:
  sizes = _TINY if tiny else SIZES["large"]
  return EncoderConfig(vocab_size=1, dtype="bfloat16", **sizes, **MODELS[model])


def _result(trial: selection.Trial, load: Callable[[], Any], portable: Any) -> Result:
  check = selection.check_backend(trial, load, portable)
  figures = {"difference": check.difference, "milliseconds": check.seconds * 1e3}
  known = {name: value for name, value in figures.items() if math.isfinite(value)}
  return {"correct": check.correct, **known, "reason": check.reason}


def _attention(model: str, tiny: bool, length: int, searches: bool) -> Iterator[Result]:
  config = _config(model, tiny)
  trial = functools.cache(backends.attention_trial(config, 1 if tiny else 16, length))
  by_name = backends.for_positions(config.positions.relative)
  for name in by_name:
    # Pallas's other tunings are known to spill.
    tuning = "search" if searches and name == "fused" else DEFAULT.name
    asked = dataclasses.replace(config, attention=name, attention_tuning=tuning)
    for candidate in backends.candidates(asked, length):
      if not candidate.unsupported_reason:
        about = {"model": model, "kernel": name, "tuning": candidate.tuning.name, "length": length}
        yield about | _result(trial, candidate.load, by_name["xla"].load())


def checks(tiny: bool) -> Iterator[Result]:
  """At a length that fills no tile."""
  rows, length = (1, 13) if tiny else (16, 499)
  config = _config("bert", tiny)
  for name, settings in _ROWS.items():
    trial = backends.row_trial(dataclasses.replace(config, **settings), 4 * rows, length)
    yield {"kernel": f"rows, {name}"} | _result(trial, backends.fused_row_kernels, RowKernels())
  for model in MODELS:
    yield from _attention(model, tiny, length, searches=False)
  fused, portable = (
    functools.partial(backends.for_positions(None)[name].load(), window=length // 8)
    for name in ("fused", "xla")
  )
  trial = backends.attention_trial(config, rows, length)
  yield {"model": "bert, window", "kernel": "fused"} | _result(trial, lambda: fused, portable)


def tunings(tiny: bool) -> Iterator[Result]:
  for model in _TUNED:
    yield from _attention(model, tiny, 8 if tiny else 512, searches=True)


def _run(arguments: argparse.Namespace) -> Iterator[Result]:
  return {"checks": checks, "tunings": tunings}[arguments.part](arguments.tiny)


def main() -> int:
  parser = common.Parser(description=__doc__)
  parser.add_argument("part", choices=["checks", "tunings"])
  parser.add_argument("--tiny", action="store_true", help="one narrow head, for a CPU")
  parser.set_defaults(run=_run)
  return common.execute(parser, None)


if __name__ == "__main__":
  sys.exit(main())
