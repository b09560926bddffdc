"""What a host spends on the corpus before its first batch, at two sizes a factor of ten apart.

python -m benchmarks.start [--tokens 100_000_000] [--experiments bert_base xlnet_base]
"""

import argparse
import json
import os
import resource
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import synthetic
from benchmarks.preparation import apart

_VOCAB_SIZE, _SENTENCES, _TOKENS_A_DOCUMENT, _TOKENS_A_MENTION = 21128, 20, 600, 64
_DOCUMENTS_AT_ONCE, _ROWS = 20_000, 256


def write_corpus(folder: Path, tokens: int) -> None:
  rng, numbers = np.random.default_rng(0), range(tokens // _TOKENS_A_DOCUMENT)
  runs = (numbers[first : first + _DOCUMENTS_AT_ONCE] for first in numbers[::_DOCUMENTS_AT_ONCE])
  parts = (
    synthetic.random_documents(rng, _VOCAB_SIZE, run, _SENTENCES, _TOKENS_A_MENTION) for run in runs
  )
  synthetic.store(folder, synthetic.tokenizer_of(_VOCAB_SIZE), parts)


def forget(folder: Path) -> None:
  """Takes its files out of the page cache, as on a machine that has just started."""
  for path in filter(Path.is_file, folder.rglob("*")):
    with open(path, "rb") as file:
      os.fsync(file.fileno())
      os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(experiment: str, folder: Path, vectors: Path) -> dict[str, float]:
  """Makes the task and 256 rows of a step. `peak_mb` leaves out the pages of mapped files."""
  import plmx
  from plmx.train.trainer import make_task

  config = plmx.get_config(experiment)
  config.data.update(path=str(folder), seq_len=128, tokenizer=None)
  config.batch_size, config.init_from, config.model.vocab_size = _ROWS, None, _VOCAB_SIZE
  if config.model.entities.layout != "off":
    config.data.update(entity_vectors=str(vectors), min_entities=1)
  process, peak, is_done = psutil.Process(), 0, threading.Event()

  def watch() -> None:
    nonlocal peak
    while not is_done.wait(0.005):
      memory = process.memory_info()
      peak = max(peak, memory.rss - memory.shared)

  watcher = threading.Thread(target=watch, daemon=True)
  watcher.start()
  read, wall, cpu = process.io_counters().read_bytes, time.perf_counter(), time.thread_time()
  make_task(config)[0].batch(1000, np.arange(_ROWS))
  is_done.set()
  return {
    "seconds": time.perf_counter() - wall,
    "cpu_seconds": time.thread_time() - cpu,
    "peak_mb": peak / 1e6,
    "with_mapped_files_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    "read_mb": (process.io_counters().read_bytes - read) / 1e6,
  }


def _megabytes(folder: Path) -> float:
  return sum(path.stat().st_size for path in folder.rglob("*")) / 1e6


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--tokens", type=int, default=100_000_000, help="of the smaller corpus")
  parser.add_argument("--experiments", nargs="+", default=["bert_base"])
  arguments = parser.parse_args()
  for tokens in (arguments.tokens, 10 * arguments.tokens):
    with tempfile.TemporaryDirectory() as place:
      folder, vectors = Path(place, "corpus"), synthetic.write_entity_vectors(Path(place, "graph"))
      apart(write_corpus, folder, tokens)
      for experiment in arguments.experiments:
        for which in ("first", "later"):
          forget(folder)
          size = _megabytes(folder)
          result = apart(start, experiment, folder, vectors)
          about = {"tokens": tokens, "experiment": experiment, "start": which, "corpus_mb": size}
          print(json.dumps(about | result | {"stored_mb": _megabytes(folder) - size}), flush=True)


if __name__ == "__main__":
  main()
