"""`plmx bench` beside its Hugging Face peer, one after the other on the same device.

NEZHA's peer needs transformers 4.41.2: name the folder that holds it in PLMX_TRANSFORMERS4.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import synthetic
from plmx.cli import common
from plmx.config.flat import to_plain

_VOCAB_SIZES = {"bert": 30522, "nezha": 21128, "xlnet": 32000}  # Those of the released models.


def _result(arguments: list[str], **environment: str) -> dict[str, Any]:
  """Each side runs in a process of its own, and so has all of the device's memory."""
  command = [sys.executable, "-m", *arguments]
  return json.loads(subprocess.check_output(command, env=os.environ | environment).splitlines()[-1])


def compare(arguments: Any) -> dict[str, Any]:
  config = common.load_config(arguments)
  encoder = config.model.encoder
  config.model.vocab_size = config.model.vocab_size or _VOCAB_SIZES[encoder]
  with tempfile.TemporaryDirectory() as folder:
    corpus = synthetic.write_corpus(Path(folder), config.model.vocab_size)
    flags = [f"--config={arguments.config}", f"--config.data.path={corpus}", *arguments.overrides]
    ours = _result(["plmx", "bench", f"--steps={arguments.steps}", *flags])
  job = {
    "model": to_plain(config.model),
    "data": to_plain(config.data),
    "batch_size": arguments.peer_batch_size or config.batch_size,
    "steps": arguments.steps,
  }
  old = {"PYTHONPATH": os.environ.get("PLMX_TRANSFORMERS4", "")} if encoder == "nezha" else {}
  peer = _result(["benchmarks.peer", json.dumps(job)], **old)
  ratio = ours["sequences_per_second"] / peer["sequences_per_second"]
  return {"ratio": ratio, "plmx": ours, "peer": peer}


def main() -> int:
  parser = common.Parser(description=__doc__)
  common.add_config_arguments(parser)
  parser.add_argument("--steps", type=common.positive, default=20)
  parser.add_argument("--peer_batch_size", type=common.positive, help="default: the config's")
  parser.set_defaults(run=compare)
  return common.execute(parser, None)


if __name__ == "__main__":
  sys.exit(main())
