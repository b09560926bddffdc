"""From made-up sentence pairs to a fine-tuning run's first batch: at first, and from the cache.

python -m benchmarks.task_start --pairs 400000
"""

import argparse
import json
import os
import string
import tempfile
import time
from pathlib import Path

import numpy as np

import plmx
from plmx.train import resume
from plmx.train.trainer import make_task

_WORDS, _WORDS_IN_A_PAIR = 30_000, 30


def write_task(folder: Path, pairs: int) -> None:
  rng = np.random.default_rng(0)
  spelt = rng.choice(list(string.ascii_lowercase), (_WORDS, 5))
  words = np.array(sorted(set(map("".join, spelt))), object)
  special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
  (folder / "vocab.txt").write_text("\n".join([*special, *words]))
  with open(folder / "train.tsv", "w") as file:
    file.write("sentence1\tsentence2\tlabel\n")
    for n, row in enumerate(words[rng.integers(len(words), size=(pairs, _WORDS_IN_A_PAIR))]):
      cut = 5 + n % 11
      file.write(f"{' '.join(row[:cut])}\t{' '.join(row[cut + n % 7 :])}\t{n % 3}\n")


def seconds_to_first_batch(folder: Path) -> float:
  start, config = time.process_time(), plmx.get_config("finetune:classify")
  config.data.path, config.data.tokenizer = str(folder / "train.tsv"), str(folder / "vocab.txt")
  task, _ = make_task(config)
  resume.fingerprints(task)
  task.batch(0, np.arange(config.batch_size))
  return time.process_time() - start


def main() -> None:
  imports = time.process_time()
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--pairs", type=int, default=400_000)
  pairs = parser.parse_args().pairs
  with tempfile.TemporaryDirectory() as name:
    os.environ["PLMX_CACHE"] = name
    write_task(folder := Path(name), pairs)
    first, again = seconds_to_first_batch(folder), seconds_to_first_batch(folder)
    size = sum(path.stat().st_size for path in folder.glob("tasks/*.npz"))
  seconds = {"imports": imports, "first": first, "from_the_cache": again}
  print(json.dumps({"pairs": pairs, "cpu_seconds": seconds, "cache_bytes": size}))


if __name__ == "__main__":
  main()
