"""`model.embed` beside sentence-transformers, on a file with a text on each line."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import sentence_transformers

import plmx


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("texts", type=Path)
  parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
  arguments = parser.parse_args()
  texts = arguments.texts.read_text("utf-8").splitlines()
  jax.config.update("jax_enable_compilation_cache", False)  # So the first call does compile.
  sides: dict[str, Callable] = {
    "plmx": plmx.load(arguments.model).embed,
    "peer": sentence_transformers.SentenceTransformer(arguments.model).encode,
  }
  result, vectors = {"texts": len(texts)}, {}
  for call in ("first", "second"):
    for side, embed in sides.items():
      start = time.perf_counter()
      vectors[side] = embed(texts)
      result[f"{side}_{call}_seconds"] = time.perf_counter() - start
    result[f"{call}_ratio"] = result[f"peer_{call}_seconds"] / result[f"plmx_{call}_seconds"]
  difference = np.abs(vectors["plmx"] - vectors["peer"]).max()
  print(json.dumps(result | {"largest_difference": float(difference)}))


if __name__ == "__main__":
  main()
