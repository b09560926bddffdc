"""What `plmx embed` and a search cost, as the passages grow in number and in length."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WORDS = "the of and to in is that for it as was with be by on not he this are or cat pig"


def write_collection(folder: Path, passages: int, words: int) -> None:
  rng, known = np.random.default_rng(0), WORDS.split()
  (folder / "qrels").mkdir()
  with open(folder / "corpus.jsonl", "w") as file:
    for n in range(passages):
      print(json.dumps({"_id": f"d{n}", "text": " ".join(rng.choice(known, words))}), file=file)
  (folder / "queries.jsonl").write_text('{"_id": "q", "text": "the cat"}\n')
  (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\td1\t1\n")


def measure(*arguments: object) -> dict[str, float]:
  command = [sys.executable, "-m", "plmx", *map(str, arguments), "--pooling=mean"]
  child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
  _, status, usage = os.wait4(child.pid, 0)
  if status:
    sys.exit(f"{' '.join(command)} failed.")
  return {"cpu_seconds": usage.ru_utime + usage.ru_stime, "megabytes": usage.ru_maxrss / 1024}


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("model", help="a tiny one shows what plmx itself costs")
  parser.add_argument("--passages", type=int, default=10_000)
  parser.add_argument("--words", type=int, default=60)
  arguments = parser.parse_args()
  for more, longer in ((1, 1), (10, 1), (1, 10)):
    size = {"passages": more * arguments.passages, "words": longer * arguments.words}
    with tempfile.TemporaryDirectory() as name:
      folder = Path(name)
      write_collection(folder, **size)
      texts, vectors = folder / "corpus.jsonl", folder / "vectors.npy"
      embed = measure("embed", arguments.model, "--data", texts, "--output", vectors)
      search = measure("evaluate", arguments.model, "--task=retrieval", "--data", folder)
    print(json.dumps(size | {"embed": embed, "search": search}), flush=True)


if __name__ == "__main__":
  main()
