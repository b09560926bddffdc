"""Writes a sample of every stored format with the installed plmx, to be kept as it is.

Run it with each release that has a new format: python tests/stored/write.py version_N.tar.xz
"""

import json
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import plmx

WORDS = ["red", "blue", "green", "cat", "dog", "runs", "sits", "very", "slowly", "house", "river"]
WORDS += ["the", "a", "near", "old", "new", "tree", "bird"]
TEXT = "the red cat sits near a river"
NARROW = {"model.num_layers": 2, "model.hidden_size": 8, "model.mlp_size": 8, "model.init_std": 0.3}
SHORT = {
  "steps": 4,
  "batch_size": 4,
  "log_every": 1,
  "mesh.data": 1,
  "optimizer.learning_rate": 0.01,
}
PRETRAINING = NARROW | {"data.path": "corpus", "data.seq_len": 16, "model.vocab_size": None}
TUNING = {"init_from": "finished/bert", "data.seq_len": 16}
RUNS = {
  "transe": ("transe", {"data.path": "triples.tsv", "model.width": 4}),
  "bert": ("bert_tiny", PRETRAINING),
  "nezha": ("nezha_tiny", PRETRAINING | {"optimizer.name": "lamb_nezha"}),
  "xlnet": ("xlnet_tiny", PRETRAINING | {"data.path": "unigram_corpus"}),
  "linkbert": ("linkbert_tiny", PRETRAINING),
  "ernie": (
    "ernie_tiny",
    PRETRAINING | {"data.entity_vectors": "exports/vectors", "data.entity_linker": "anchors"},
  ),
  "promcse": ("promcse_tiny", TUNING | {"data.path": "triplets.csv", "model.prompts.length": 2}),
  "simcse": ("promcse_tiny:simcse", TUNING | {"data.path": "triplets.csv"}),
  "classify": ("finetune:classify", TUNING | {"data.path": "labels.jsonl"}),
  "regress": ("finetune:regress", TUNING | {"data.path": "scores.jsonl"}),
  "tag": ("finetune:tag", TUNING | {"data.path": "tags.jsonl"}),
}
EXPORTS = {
  "exports/hf": ("finished/classify", "hf"),
  "exports/hf_embedder": ("finished/simcse", "hf"),
  "exports/hf_xlnet": ("finished/xlnet", "hf"),
  "exports/orbax": ("finished/ernie", "orbax"),
  "exports/onnx": ("finished/classify", "onnx"),
}
RECORDS = {"classify": {"text": TEXT}, "regress": {"text": TEXT}, "tag": {"tokens": TEXT.split()}}


def command(line):
  subprocess.run([sys.executable, "-m", "plmx", *line.split()], check=True)


def write_lines(name, lines):
  Path(name).write_text("".join(f"{line}\n" for line in lines))


def write_inputs():
  rng = random.Random(0)

  def words():
    return rng.choices(WORDS, k=rng.randint(3, 12))

  def page(number):
    text, mentions = "", []
    for _ in range(6):
      entity = rng.randrange(9)
      mentions.append(
        {"start": len(text), "end": len(text + WORDS[entity]), "entity": f"Q{entity}"}
      )
      text += f"{WORDS[entity]} {' '.join(words())} .\n"
    return {"id": f"d{number}", "text": text, "mentions": mentions, "links": [f"d{number // 2}"]}

  rows = [words() for _ in range(60)]
  records = {
    "pages": map(page, range(40)),
    "labels": ({"text": " ".join(x), "label": "yes" if "cat" in x else "no"} for x in rows),
    "scores": ({"text": " ".join(x), "score": len(x)} for x in rows),
    "tags": ({"tokens": x, "tags": ["B-hue" if w in WORDS[:3] else "O" for w in x]} for x in rows),
  }
  for name, items in records.items():
    write_lines(f"{name}.jsonl", map(json.dumps, items))
  triplets = (",".join(" ".join(words()) for _ in range(3)) for _ in range(60))
  write_lines("triplets.csv", ["sent0,sent1,hard_neg", *triplets])
  write_lines("triples.tsv", (f"Q{a}\tr{b}\tQ{(a + b) % 9}" for a in range(9) for b in range(1, 8)))
  write_lines("vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS])


def outputs(folder, record=None):
  model = plmx.load(folder)
  found = {"vector": model.embed([TEXT])[0].tolist()}
  return found | ({"record": record, "prediction": model.predict([record])[0]} if record else {})


def write_samples():
  write_inputs()
  command("prepare pages.jsonl --tokenizer vocab.txt --output corpus")
  command("tokenizer pages.jsonl --kind unigram --vocab_size 50 --output unigram")
  command("prepare pages.jsonl --tokenizer unigram --output unigram_corpus")
  command("anchors pages.jsonl --output anchors")
  command("link labels.jsonl --anchors anchors --output linked.jsonl")
  runs, models = {}, {}
  for name, (experiment, own) in RUNS.items():
    config, settings = plmx.get_config(experiment), SHORT | own
    config.update_from_flattened_dict(settings | {"stop_at_step": 2})
    plmx.run(config, f"stopped/{name}")
    shutil.copytree(f"stopped/{name}", f"finished/{name}")
    config.stop_at_step = None
    result = plmx.run(config, f"finished/{name}")
    runs[name] = {"experiment": experiment, "settings": settings, "result": result}
    if name == "transe":
      command("export finished/transe --format vectors --output exports/vectors")
    else:
      models[f"finished/{name}"] = outputs(f"finished/{name}", RECORDS.get(name))
  for folder, (source, kind) in EXPORTS.items():
    command(f"export {source} --format {kind} --output {folder}")
    if kind != "onnx":
      models[folder] = outputs(folder, RECORDS.get(Path(source).name))
  Path("expected.json").write_text(json.dumps({"text": TEXT, "runs": runs, "models": models}))


def is_kept(entry):
  """Reports are made anew, and TensorBoard's files are named after the machine."""
  entry.uid = entry.gid = entry.mtime = 0
  entry.uname = entry.gname = ""
  return None if Path(entry.name).name in ("report.html", "tensorboard") else entry


if __name__ == "__main__":
  with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as folder:
    with chdir(folder):
      write_samples()
    archive.add(folder, ".", filter=is_kept)
