"""The recipes of benchmarks/finetune.py in transformers, sharing no code with plmx.

PYTHONPATH=$PLMX_TRANSFORMERS4 python benchmarks/finetune_peer.py TASK DATA_FOLDER SEED

It needs transformers 4, whose SQuAD scoring was dropped from release 5.
"""

import gzip
import json
import lzma
import math
import sys
import time
from pathlib import Path

import numpy as np
import scipy.stats
import seqeval.metrics
import sklearn.metrics
import torch
import transformers
from transformers.data.metrics import squad_metrics

RECIPES = json.loads(Path(__file__).with_name("finetune_recipes.json").read_text())
MODEL = "google/bert_uncased_L-2_H-128_A-2"


def read(path):
  with (gzip if path.suffix == ".gz" else lzma).open(path, "rt", encoding="utf-8-sig") as file:
    return file.read()


def fit_and_predict(model, collate, train, dev, recipe):
  """Trains on shuffled batches, each padded to its longest row, and yields each dev output."""
  size = recipe["batch_size"]
  steps = recipe["epochs"] * math.ceil(len(train) / size)
  groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
  ]
  optimizer = torch.optim.AdamW(groups, recipe["learning_rate"], eps=1e-6, fused=True)
  schedule = transformers.get_linear_schedule_with_warmup(optimizer, round(steps / 10), steps)
  model.train()
  for _ in range(recipe["epochs"]):
    for batch in torch.utils.data.DataLoader(train, size, shuffle=True, collate_fn=collate):
      model(**batch).loss.backward()
      torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
      optimizer.step()
      schedule.step()
      optimizer.zero_grad()
  model.eval()
  with torch.no_grad():
    return [model(**batch) for batch in torch.utils.data.DataLoader(dev, size, collate_fn=collate)]


def pairs(tokenizer, recipe, paths, columns, kind):
  """`columns` are the label's and the two texts'. A file with classes has a header."""

  def rows(path):
    cells = [line.split("\t") for line in read(path).strip("\n").split("\n")[kind is int :]]
    label, *texts = columns
    options = {"truncation": True, "max_length": recipe["seq_len"]}
    return [
      {**tokenizer(*(row[i] for i in texts), **options), "label": kind(row[label])} for row in cells
    ]

  train, dev = map(rows, paths)
  model = transformers.AutoModelForSequenceClassification.from_pretrained(
    MODEL, num_labels=2 if kind is int else 1
  )
  collate = transformers.DataCollatorWithPadding(tokenizer)
  outputs = fit_and_predict(model, collate, train, dev, recipe)
  return [row["label"] for row in dev], torch.cat([output.logits for output in outputs]).numpy()


def mrpc(tokenizer, recipe, paths):
  gold, logits = pairs(tokenizer, recipe, paths, (0, 3, 4), int)
  return {
    "accuracy": sklearn.metrics.accuracy_score(gold, logits.argmax(1)),
    "f1": sklearn.metrics.f1_score(gold, logits.argmax(1)),
  }


def stsb(tokenizer, recipe, paths):
  gold, logits = pairs(tokenizer, recipe, paths, (4, 5, 6), float)
  return {
    "pearson": scipy.stats.pearsonr(gold, logits[:, 0])[0],
    "spearman": scipy.stats.spearmanr(gold, logits[:, 0])[0],
  }


def ncbi(tokenizer, recipe, paths):
  names = ["B-Disease", "I-Disease", "O"]

  def rows(path):
    for block in read(path).strip().split("\n\n"):
      words, tags = zip(*(line.split("\t") for line in block.split("\n")), strict=True)
      encoded = tokenizer(list(words), is_split_into_words=True)
      owners = encoded.word_ids()
      labels = [
        -100 if word in (None, before) else names.index(tags[word])
        for word, before in zip(owners, [None, *owners], strict=False)
      ]
      assert len(labels) <= recipe["seq_len"]
      yield {**encoded, "labels": labels}

  train, dev = (list(rows(path)) for path in paths)
  model = transformers.AutoModelForTokenClassification.from_pretrained(MODEL, num_labels=3)
  collate = transformers.DataCollatorForTokenClassification(tokenizer)
  outputs = fit_and_predict(model, collate, train, dev, recipe)
  best = [row for output in outputs for row in output.logits.argmax(-1).tolist()]
  gold = [[names[label] for label in row["labels"] if label >= 0] for row in dev]
  found = [
    [names[tag] for tag, label in zip(tags, row["labels"], strict=False) if label >= 0]
    for tags, row in zip(best, dev, strict=True)
  ]
  return {"f1": seqeval.metrics.f1_score(gold, found)}


def squad(tokenizer, recipe, paths):
  def windows(question, context):
    encoded = tokenizer(
      question.strip(),
      context,
      truncation="only_second",
      max_length=recipe["seq_len"],
      stride=recipe["window_overlap"],
      return_overflowing_tokens=True,
    )
    for n, encoding in enumerate(encoded.encodings):
      inside = [i for i, part in enumerate(encoding.sequence_ids) if part == 1]
      row = {name: encoded[name][n] for name in tokenizer.model_input_names}
      yield row, {i: encoding.offsets[i] for i in inside}

  train = []
  for article in json.loads(read(paths[0]))["data"]:
    for paragraph in article["paragraphs"]:
      for qa in paragraph["qas"]:
        start = qa["answers"][0]["answer_start"]
        end = start + len(qa["answers"][0]["text"])
        for row, offsets in windows(qa["question"], paragraph["context"]):
          first = [i for i, (a, _) in offsets.items() if a <= start]
          last = [i for i, (_, b) in offsets.items() if b >= end]
          span = (first[-1], last[0]) if first and last else (0, 0)
          train.append({**row, "start_positions": span[0], "end_positions": span[1]})

  passages = [json.loads(line) for line in read(paths[1]).strip().split("\n")[1:]]
  questions = [(qa, passage["context"]) for passage in passages for qa in passage["qas"]]
  dev = [
    (number, *window)
    for number, (qa, context) in enumerate(questions)
    for window in windows(qa["question"], context)
  ]
  rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), recipe["dropout"])
  model = transformers.AutoModelForQuestionAnswering.from_pretrained(MODEL, **rates)
  collate = transformers.DataCollatorWithPadding(tokenizer)
  outputs = fit_and_predict(model, collate, train, [row for _, row, _ in dev], recipe)
  logits = [
    pair for o in outputs for pair in zip(o.start_logits.numpy(), o.end_logits.numpy(), strict=True)
  ]
  best = [(-math.inf, "")] * len(questions)
  for (number, _, offsets), (starts, ends) in zip(dev, logits, strict=True):
    for i in np.argsort(-starts)[:20]:
      for j in np.argsort(-ends)[:20]:
        if i in offsets and j in offsets and 0 <= j - i < 30:
          text = questions[number][1][offsets[i][0] : offsets[j][1]]
          best[number] = max(best[number], (starts[i] + ends[j], text))
  rules = {"exact_match": squad_metrics.compute_exact, "f1": squad_metrics.compute_f1}
  return {
    name: np.mean(
      [
        max(rule(answer["text"], text) for answer in qa["detected_answers"])
        for (qa, _), (_, text) in zip(questions, best, strict=True)
      ]
    )
    for name, rule in rules.items()
  }


def main(task, folder, seed):
  transformers.set_seed(int(seed))
  torch.set_flush_denormal(True)  # As XLA does. They are slow, and far too small to matter.
  recipe, start = RECIPES[task], time.process_time()
  paths = [Path(folder) / recipe[split] for split in ("train", "dev")]
  run = {"mrpc": mrpc, "stsb": stsb, "ncbi": ncbi, "squad": squad}[task]
  scores = run(transformers.AutoTokenizer.from_pretrained(MODEL), recipe, paths)
  scores = {name: float(value) for name, value in scores.items()}
  seconds = time.process_time() - start
  print(json.dumps({"task": task, "seed": int(seed), **scores, "cpu_seconds": seconds}))


if __name__ == "__main__":
  main(*sys.argv[1:])
