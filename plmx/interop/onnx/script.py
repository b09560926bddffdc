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


class Words:
  """A tagger's row. As in training, the model reads the text's words with a space between them."""

  def __init__(self, folder: Path, head: dict, text: str, tokenizer: Any, filler: int) -> None:
    self._rules = runpy.run_path(str(folder / "tagging.py"))
    self._labels, self._text = head["labels"], text
    units = head["options"].get("units")
    # No rule finds "given" words, so the caller has put spaces between them.
    self._spans = self._rules["cut"](text, "spaces" if units == "given" else units)
    self._words = [unicodedata.normalize("NFC", text[a:b]).strip() for a, b in self._spans]
    row = tokenizer.encode(" ".join(self._words))
    owners, every_word = self._owners(row), np.arange(len(self._words))
    # A word that the tokenizer deletes, such as a zero-width space, still needs its tag.
    lost = np.setdiff1d(every_word, owners)
    at = np.searchsorted(owners, lost)
    self.ids, self.type_ids = np.insert(row.ids, at, filler), np.insert(row.type_ids, at, 0)
    self._firsts = np.searchsorted(np.insert(owners, at, lost), every_word)

  def _owners(self, row: Any) -> Any:
    """The word of each token. Special tokens stand before and after every word."""
    ends = np.cumsum([len(word) + 1 for word in self._words]) - 1
    owners = np.searchsorted(ends, [start for start, _ in row.offsets], "right")
    is_text = np.array([part is not None for part in row.sequence_ids])
    return np.where(is_text, owners, np.where(is_text.cumsum() > 0, len(ends), -1))

  def char_to_token(self, offset: int, part: int) -> int | None:
    word = np.searchsorted([end for _, end in self._spans], offset, "right")
    return self._firsts[word] if word < len(self._firsts) else None

  def result(self, logits: Any) -> dict[str, Any]:
    logits = logits[self._firsts]
    tags, rules = [self._labels[n] for n in logits.argmax(-1)], self._rules
    scores = 1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1)
    marked = [f"S-{tag}" for tag in tags] if rules["mark_no_spans"](self._labels) else tags
    found = rules["spelt_out"](rules["entities"](marked), self._text, self._spans, scores)
    return {"entities": found, "tags": [list(pair) for pair in zip(self._words, tags, strict=True)]}


def padded(rows: list, value: int = 0) -> Any:
  longest = max(map(len, rows))
  return np.array([[*row, *[value] * (longest - len(row))] for row in rows], np.int64)


def entity_inputs(folder: Path, width: int, marked: list[list[str]], rows: list) -> dict[str, Any]:
  mask = padded([[0] * len(row.ids) for row in rows])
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
  tokenizer.no_padding()
  if pooling := about["pooling"]:
    prompt = pooling.get("prompts", {}).get(pooling.get("default_prompt_name"), "")
    texts = [prompt + text for text in texts]
    if pooling["max_length"]:
      side = special.get("truncation_side", "right")
      tokenizer.enable_truncation(pooling["max_length"], direction=side)
  whole: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
  pad_id = whole.token_to_id(special["pad_token"])
  kind, labels = about["head"]["kind"], about["head"]["labels"]
  takes_pairs = not pooling and kind != "tagging"
  parts = marked = [text.split("\t", 1) if takes_pairs else [text] for text in texts]
  entities = about["model"].get("entities", {"layout": "off"})
  if has_entities := entities["layout"] != "off":
    parts = [[MENTION.sub(r"\2", part) for part in text] for text in marked]
  rows: Any
  if kind == "tagging":
    filler = whole.token_to_id(special.get("unk_token") or special["pad_token"])
    rows = [Words(folder, about["head"], text, tokenizer, filler) for (text,) in parts]
  else:
    rows = tokenizer.encode_batch([tuple(part) if len(part) == 2 else part[0] for part in parts])
  if (longest := max(len(row.ids) for row in rows)) > about["max_length"]:
    sys.exit(f"A text has {longest} tokens, but the model takes {about['max_length']}.")
  inputs = {
    "input_ids": padded([row.ids for row in rows], pad_id),
    "attention_mask": padded([[1] * len(row.ids) for row in rows]),
    "token_type_ids": padded([row.type_ids for row in rows]),
  }
  if has_entities:
    inputs |= entity_inputs(folder, entities["width"], marked, rows)
  session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
  names = [output.name for output in session.get_outputs()]
  outputs = dict(zip(names, session.run(names, inputs), strict=True))
  results = []
  for n, row in enumerate(rows):
    found = {name: array[n] for name, array in outputs.items()}
    if kind == "tagging":
      results.append(row.result(found["logits"]))
      continue
    words = [i for i, part in enumerate(row.sequence_ids) if part is not None]
    masks = [i for i in words if row.tokens[i].strip() == special.get("mask_token")]
    result: dict[str, Any]
    if kind == "sequence":
      result = {"logits": dict(zip(labels or ["value"], found["logits"].tolist(), strict=True))}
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
