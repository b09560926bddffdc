"""Runs the model in this folder, and prints a line of JSON for each text.

  pip install onnxruntime tokenizers
  python run.py TEXT...

A tab inside a TEXT separates the two parts of a pair, such as a question and its passage.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tokenizers

LONGEST_ANSWER = 30  # In tokens.


def run(folder: Path, texts: list[str]) -> list[dict[str, Any]]:
  about = json.loads((folder / "model.json").read_bytes())
  special = json.loads((folder / "tokenizer_config.json").read_bytes())
  tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
  tokenizer.enable_padding(pad_id=tokenizer.token_to_id(special["pad_token"]))
  parts = [text.split("\t", 1) for text in texts]
  rows = tokenizer.encode_batch([tuple(part) if len(part) == 2 else part[0] for part in parts])
  if len(rows[0]) > about["max_length"]:
    sys.exit(f"A text has {len(rows[0])} tokens, but the model takes {about['max_length']}.")
  inputs = {
    "input_ids": np.array([row.ids for row in rows], np.int64),
    "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
    "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
  }
  session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
  names = [output.name for output in session.get_outputs()]
  outputs = dict(zip(names, session.run(names, inputs), strict=True))
  kind, labels, results = about["head"]["kind"], about["head"]["labels"], []
  for n, row in enumerate(rows):
    found = {name: array[n] for name, array in outputs.items()}
    words = [i for i, part in enumerate(row.sequence_ids) if part is not None]
    masks = [i for i in words if row.tokens[i].strip() == special.get("mask_token")]
    result: dict[str, Any]
    if kind == "sequence":
      result = {"logits": dict(zip(labels or ["value"], found["logits"].tolist(), strict=True))}
    elif kind == "tagging":
      result = {"tags": [[row.tokens[i], labels[found["logits"][i].argmax()]] for i in words]}
    elif kind == "span":
      inside = [i for i in words if row.sequence_ids[i] == len(parts[n]) - 1]
      spans = [(i, j) for i in inside for j in inside if 0 <= j - i < LONGEST_ANSWER]
      i, j = max(spans, key=lambda s: found["start_logits"][s[0]] + found["end_logits"][s[1]])
      result = {"answer": parts[n][-1][row.offsets[i][0] : row.offsets[j][1]]}
    elif masks and "logits" in found and "embedding" in found:
      result = {"masks": [tokenizer.decode([found["logits"][i].argmax()], False) for i in masks]}
    else:
      name = "embedding" if "embedding" in found else names[0]
      result = {name: found[name].tolist()}
    results.append(result)
  return results


if __name__ == "__main__":
  if len(sys.argv) < 2:
    sys.exit(__doc__)
  for line in run(Path(__file__).parent, sys.argv[1:]):
    print(json.dumps(line))
