"""`model.embed` beside sentence-transformers, on a file with a text on each line."""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import sentence_transformers

import plmx


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("texts", type=Path)
  parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
  arguments = parser.parse_args()
  texts = arguments.texts.read_text("utf-8").splitlines()
  peer = sentence_transformers.SentenceTransformer(arguments.model)
  result, vectors = {"texts": len(texts)}, []
  for name, embed in {"plmx": plmx.load(arguments.model).embed, "peer": peer.encode}.items():
    for round_name in ("first", "second"):  # The first compiles.
      start = time.perf_counter()
      vectors.append(embed(texts))
      result[f"{name}_{round_name}_seconds"] = time.perf_counter() - start
  result["ratio"] = result["peer_second_seconds"] / result["plmx_second_seconds"]
  print(json.dumps(result | {"largest_difference": float(np.abs(vectors[0] - vectors[2]).max())}))


if __name__ == "__main__":
  main()
