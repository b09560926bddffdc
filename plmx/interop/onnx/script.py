"""Runs the model in this folder, and prints a line of JSON for each text.

  pip install onnxruntime 'tokenizers<1'
  python run.py TEXT...

A tab inside a TEXT separates the two parts of a pair, such as a question and its passage. For a
model with entities, [[ID|words]] marks a mention.
"""

import json
import re
import runpy
import sys
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tokenizers

LONGEST_ANSWER = 30  # In tokens.
MENTION = re.compile(r"\[\[([^|\]]+)\|([^\]]+)\]\]")


class Tagger:
  """Reads a text as the model was trained to: as words, with a space between them."""

  def __init__(self, folder: Path, head: dict[str, Any], text: str) -> None:
    self._rules, self._labels = runpy.run_path(str(folder / "tagging.py")), head["labels"]
    units = head["options"].get("units")
    # No rule finds such words, so the caller has put spaces between them.
    self._text, self._spans = text, self._rules["cut"](text, "spaces" if units == "given" else units)
    self.words = [unicodedata.normalize("NFC", text[a:b]).strip() for a, b in self._spans]
    self._ends = np.cumsum([len(word) + 1 for word in self.words]) - 1
    self.read = " ".join(self.words)

  def moved(self, offset: int) -> int:
    """From a character of the text to the first of its word in what the model reads."""
    word = np.searchsorted([end for _, end in self._spans], offset, "right")
    return int(self._ends[word]) - len(self.words[word])

  def _owners(self, row: Any) -> Any:
    """The word of each token. Special tokens stand before and after every word."""
    owners = np.searchsorted(self._ends, [start for start, _ in row.offsets], "right")
    is_text = np.array([part is not None for part in row.sequence_ids])
    return np.where(is_text, owners, np.where(is_text.cumsum() > 0, len(self.words), -1))

  def filled(self, row: Any, filler: int) -> tuple[list[int], list[int], Any]:
    """The ids and types with a token for each word that has none, and where every word starts."""
    owners = self._owners(row)
    lost = np.setdiff1d(np.arange(len(self.words)), owners)
    at = np.searchsorted(owners, lost)
    firsts = np.searchsorted(np.insert(owners, at, lost), np.arange(len(self.words)))
    return np.insert(row.ids, at, filler).tolist(), np.insert(row.type_ids, at, 0).tolist(), firsts

  def result(self, logits: Any) -> dict[str, Any]:
    tags, rules = [self._labels[n] for n in logits.argmax(-1)], self._rules
    scores = 1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1)
    marked = [f"S-{tag}" for tag in tags] if rules["mark_no_spans"](self._labels) else tags
    found = rules["spelt_out"](rules["entities"](marked), self._text, self._spans, scores)
    return {"entities": found, "tags": [list(pair) for pair in zip(self.words, tags, strict=True)]}


def entity_inputs(folder: Path, width: int, marked: list[list[str]], rows: list) -> dict[str, Any]:
  mask = np.zeros((len(rows), len(rows[0])), np.int64)
  vectors = np.zeros((*mask.shape, width), np.float32)
  numbers = {}
  if (folder / "entities").is_dir():
    ids = (folder / "entities/ids.txt").read_bytes().decode().split("\n")
    numbers = {name: n for n, name in enumerate(ids)}
    table = np.load(folder / "entities/vectors.npy", mmap_mode="r")
  for n, parts in enumerate(marked):
    for part, text in enumerate(parts):
      for found in MENTION.finditer(text):
        token = rows[n].char_to_token(len(MENTION.sub(r"\2", text[: found.start()])), part)
        if found[1] not in numbers or token is None:
          sys.exit(f"{found[0]} names no entity of entities/ids.txt, or starts with no token.")
        mask[n, token], vectors[n, token] = 1, table[numbers[found[1]]]
  return {"entity_mask": mask, "entity_vectors": vectors}


def run(folder: Path, texts: list[str]) -> list[dict[str, Any]]:
  about = json.loads((folder / "model.json").read_bytes())
  special = json.loads((folder / "tokenizer_config.json").read_bytes())
  is_plain = (folder / "plain_tokenizer.json").exists()  # With it, a typed [SEP] is text.
  tokenizer_file = "plain_tokenizer.json" if is_plain else "tokenizer.json"
  tokenizer = tokenizers.Tokenizer.from_file(str(folder / tokenizer_file))
  tokenizer.encode_special_tokens = is_plain
  if pooling := about["pooling"]:
    prompt = pooling.get("prompts", {}).get(pooling.get("default_prompt_name"), "")
    texts = [prompt + text for text in texts]
    if pooling["max_length"]:
      side = special.get("truncation_side", "right")
      tokenizer.enable_truncation(pooling["max_length"], direction=side)
  whole = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
  tokenizer.enable_padding(pad_id=whole.token_to_id(special["pad_token"]))
  parts = marked = [[text] if pooling else text.split("\t", 1) for text in texts]
  entities = about["model"].get("entities", {"layout": "off"})
  if has_entities := entities["layout"] != "off":
    parts = [[MENTION.sub(r"\2", part) for part in text] for text in marked]
  rows = tokenizer.encode_batch([tuple(part) if len(part) == 2 else part[0] for part in parts])
  if len(rows[0]) > about["max_length"]:
    sys.exit(f"A text has {len(rows[0])} tokens, but the model takes {about['max_length']}.")
  inputs = {
    "input_ids": np.array([row.ids for row in rows], np.int64),
    "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
    "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
  }
  if has_entities:
    inputs |= entity_inputs(folder, entities["width"], marked, rows)
  session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
  names = [output.name for output in session.get_outputs()]
  outputs = dict(zip(names, session.run(names, inputs), strict=True))
  kind, labels = about["head"]["kind"], about["head"]["labels"]
  results = []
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
