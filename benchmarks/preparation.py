"""Times `plmx prepare` beside bare `tokenizers` batch encoding, and as workers and input grow.

python -m benchmarks.preparation peer|workers|scale|files|streams
"""

import argparse
import bz2
import collections
import gzip
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

TOKENIZERS = {
  "english": "google-bert/bert-base-uncased",
  "chinese": "google-bert/bert-base-chinese",
}
DISTINCT_WORDS = 60_000  # Then a shard has about as many distinct spans as one of Wikipedia.


def _words(language: str, rng: np.random.Generator) -> np.ndarray:
  """The built-in sample's words by frequency, then compounds of them for a long tail."""
  import rjieba

  from plmx.data_pipelines import sample

  text = " ".join(document.text for document in sample.read())
  if language == "english":
    found = re.findall(r"\b[a-z]+\b", text)
  else:
    found = rjieba.cut("".join(re.findall("[\u4e00-\u9fff]+", text)))
  words = np.array([word for word, _ in collections.Counter(found).most_common()], object)
  heads, tails = rng.choice(words[:1000], (2, DISTINCT_WORDS))
  return np.concatenate([words, heads + tails])[:DISTINCT_WORDS]


def generate(path: Path, megabytes: int, language: str) -> None:
  """Words by Zipf's law, in sentences of 20, paragraphs of 80 and documents of 500 on average."""
  rng = np.random.default_rng(0)
  words = _words(language, rng)
  after = [" ", ", ", ". The ", ".\nThe ", ".\n\nThe "]
  if language == "chinese":
    after = ["", "，", "。", "。\n", "。\n\n"]
  spelt = (words[:, None] + np.array(after, object)).ravel()
  with open(path, "wb") as file:
    while file.tell() < megabytes * 1e6:
      ranks = (DISTINCT_WORDS ** rng.random(100_000)).astype(int) - 1
      marks = rng.choice(len(after), len(ranks), p=[0.89, 0.06, 0.0375, 0.0105, 0.002])
      file.write("".join(spelt[ranks * len(after) + marks].tolist()).encode())


def compress(path: Path, form: str) -> Path:
  """As 16 gzip files, like PubMed's, or as bzip2 streams of 500 kB, like Wikipedia's."""
  content, folder = path.read_bytes(), path.with_name(f"{form}-{path.stat().st_size}")
  folder.mkdir()
  if form == "streams":
    runs = (content[start : start + 500_000] for start in range(0, len(content), 500_000))
    (folder / "text.bz2").write_bytes(b"".join(map(bz2.compress, runs)))
    return folder
  documents = content.split(b"\n\n")
  for n in range(16):
    (folder / f"{n}.txt.gz").write_bytes(gzip.compress(b"\n\n".join(documents[n::16]), 6))
  return folder


def bare_encoding(path: Path, tokenizer: Path) -> dict[str, float]:
  """The batch calls alone, on one core: no start-up, no reading, and nothing stored."""
  os.environ["TOKENIZERS_PARALLELISM"] = "false"
  import tokenizers

  backend = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
  lines = [line for line in path.read_text("utf-8").split("\n") if line]
  wall, cpu = time.perf_counter(), time.process_time()
  for start in range(0, len(lines), 1000):
    backend.encode_batch(lines[start : start + 1000], add_special_tokens=False)
  return {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}


def save_tokenizer(language: str, folder: Path) -> None:
  from plmx.data.tokenizers.loading import load_tokenizer

  folder.mkdir()
  load_tokenizer(TOKENIZERS[language]).save(folder)


def apart(function, *arguments):
  """In another process, since a command's peak memory starts from its parent's."""
  with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    return pool.submit(function, *arguments).result()


def timed(*arguments: object) -> dict[str, float]:
  """A whole plmx command. The memory is the peak of its largest process."""
  start = time.perf_counter()
  command = [sys.executable, "-m", "plmx", *map(str, arguments)]
  process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
  os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
  own = psutil.Process(process.pid).cpu_times()  # Without its workers'.
  _, status, usage = os.wait4(process.pid, 0)
  if status:
    sys.exit(f"Failed: {' '.join(command)}")
  return {
    "seconds": time.perf_counter() - start,
    "cpu_seconds": usage.ru_utime + usage.ru_stime,
    "main_cpu_seconds": own.user + own.system,
    "peak_mb": usage.ru_maxrss * 1024 / 1e6,
    "load": os.getloadavg()[0],
  }


def compare(arguments: argparse.Namespace, folder: Path) -> tuple[dict, dict]:
  """Two measurements, of which the first is the base."""
  tokenizer, megabytes = folder / "tokenizer", arguments.megabytes
  apart(save_tokenizer, arguments.language, tokenizer)

  def text(size: int) -> Path:
    apart(generate, folder / "text.txt", size, arguments.language)
    return folder / "text.txt"

  def prepare(path: Path, workers: int, name: str) -> dict[str, float]:
    flags = "--tokenizer", tokenizer, "--output", folder / name, "--workers", workers
    return {"megabytes": path.stat().st_size / 1e6, **timed("prepare", path, *flags)}

  def prepare_and_start(size: int) -> dict[str, float]:
    result = prepare(text(size), 2, str(size))
    start = timed("inspect", "--config", "bert_tiny", f"--config.data.path={folder / str(size)}")
    return {**result, **{f"first_rows_{name}": start[name] for name in ("seconds", "cpu_seconds")}}

  def prepare_compressed(size: int) -> dict[str, float]:
    path = apart(compress, text(size), arguments.against)
    flags = "--tokenizer", tokenizer, "--output", folder / str(size), "--documents", "block"
    return {"megabytes": size, **timed("prepare", path, *flags, "--workers", 2)}

  if arguments.against in ("files", "streams"):
    return prepare_compressed(megabytes), prepare_compressed(10 * megabytes)
  if arguments.against == "scale":
    return prepare_and_start(megabytes), prepare_and_start(10 * megabytes)
  path = arguments.text or text(megabytes)
  if arguments.against == "workers":
    return prepare(path, 2, "two"), prepare(path, 1, "one")
  return apart(bare_encoding, path, tokenizer), prepare(path, 1, "one")


def main() -> None:
  names = {
    "peer": ("tokenizers", "plmx"),
    "workers": ("two_workers", "one_worker"),
    **dict.fromkeys(("scale", "files", "streams"), ("small", "ten_times")),
  }
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("against", choices=names)
  parser.add_argument("--language", choices=TOKENIZERS, default="english")
  parser.add_argument("--megabytes", type=int, default=100, help="of generated text")
  parser.add_argument("--text", type=Path, help="plain UTF-8 text, for `peer` and `workers`")
  arguments = parser.parse_args()
  with tempfile.TemporaryDirectory() as folder:
    base, other = compare(arguments, Path(folder))
  ratios = {name: other[name] / base[name] for name in base if name != "load"}
  print(
    json.dumps(
      {**dict(zip(names[arguments.against], (base, other), strict=True)), "ratios": ratios}
    )
  )


if __name__ == "__main__":
  main()
