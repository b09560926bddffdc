"""TransE on a made-up graph with two triples for each entity: loading it, and a step.

python -m benchmarks.graph --entities 5000000 --width 32
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import plmx
from plmx.train import hardware, memory
from plmx.train.trainer import Trainer, make_task

_RELATIONS, _LINES_AT_ONCE = 800, 100_000


def write_graph(path: Path, entities: int) -> int:
  rng = np.random.default_rng(0)
  heads = np.concatenate([rng.permutation(entities), rng.integers(entities, size=entities)])
  rest = rng.integers([_RELATIONS, entities], size=(len(heads), 2))
  with open(path, "w") as file:
    for part in np.array_split(np.column_stack([heads, rest]), len(heads) // _LINES_AT_ONCE + 1):
      file.write("Q%d\tP%d\tQ%d\n" * len(part) % tuple(part.ravel().tolist()))
  return len(heads)


def step_seconds(trainer: Trainer, steps: int) -> float:
  state, frozen = trainer.init()
  for step in range(-2, steps):
    if not step:
      jax.block_until_ready(state)
      start = time.process_time()
    state, _ = trainer.step(state, frozen, trainer.inputs(step + 2))
  jax.block_until_ready(state)
  return (time.process_time() - start) / steps


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--entities", type=int, default=500_000)
  parser.add_argument("--width", type=int, default=100)
  parser.add_argument("--steps", type=int, default=100, help="0 only loads")
  parser.add_argument("--dense", action="store_true", help="update the whole table")
  flags = parser.parse_args()
  hardware.keep_freed_memory()  # As a run does.
  config = plmx.get_config("transe")
  config.model.width, config.optimizer.sparse = flags.width, not flags.dense
  with tempfile.TemporaryDirectory() as folder:
    config.data.path = f"{folder}/train.tsv"
    triples, start = write_graph(Path(config.data.path), flags.entities), time.process_time()
    task, mesh = make_task(config)
  loading = time.process_time() - start
  stepping = step_seconds(memory.fit(Trainer(task, mesh)), flags.steps) if flags.steps else None
  peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
  seconds = {"loading_cpu_seconds": loading, "step_cpu_seconds": stepping}
  print(json.dumps({**vars(flags), "triples": triples, **seconds, "peak_memory_gib": peak}))


if __name__ == "__main__":
  main()
