"""One table, saved in every format, gives the same records through every command."""

import json

import numpy as np
import pytest

import plmx
from plmx.data.corpus import Corpus
from plmx.data.embeddings.views import read_views
from plmx.data.tables.records import Options
from plmx.data.tokenizers.wordpiece import SPECIAL_TOKENS
from plmx.tasks.transe import load_graph
from tests import support
from tests.data import saving
from tests.data_pipelines.reading import documents_of
from tests.tasks.finetuning import toys

WORDS = ("cat", "café", "부산", "好", "çalış", "7", '"', ",", ";", "|", "'", "#", "[", "]")
GAPS = (" ", " ", " ", " ", "\n", "\t")


def random_text(rng):
  words = ["cat", *rng.choice(WORDS, rng.integers(3, 9))]
  return "".join(f"{word}{rng.choice(GAPS)}" for word in rng.permutation(words)).strip()


def spaced(text):
  return " ".join(text.split())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
  """A classifier whose vocabulary holds every word."""
  folder = tmp_path_factory.mktemp("model")
  (folder / "vocab.txt").write_text(
    "\n".join([*SPECIAL_TOKENS, "Cased", *WORDS, *toys.COLOURS, *toys.OTHERS])
  )
  config = toys.config("classify", folder, data__tokenizer=str(folder / "vocab.txt"), epochs=1)
  plmx.run(config, folder / "run")
  return folder / "run"


@pytest.mark.parametrize("seed, form", list(enumerate(saving.FORMATS)))
def test_every_command_gets_the_records_that_were_saved(model, tmp_path, capsys, seed, form):
  rng, encoding = np.random.default_rng(seed), "gb18030" if "gb18030" in form else "utf-8"
  texts, others = ([random_text(rng) for _ in range(8)] for _ in range(2))
  ids, labels = [f"d{n}" for n in range(8)], [toys.COLOURS[: 1 + n % 3] for n in range(8)]
  rows = zip(ids, texts, map(list, labels), strict=True)
  path = saving.save(
    form, [dict(zip(("id", "text", "labels"), r, strict=True)) for r in rows], tmp_path
  )

  def command(*words):
    status, results, log = support.command(capsys, *words)
    assert status == 0, log
    return results

  loaded, reading = plmx.load(model), ["--data", path, "--encoding", encoding]
  said = command("predict", model, *reading)
  assert [one["id"] for one in said] == ids and len({one["line"] for one in said}) == 8
  assert [one["scores"] for one in said] == [one["scores"] for one in loaded.predict(texts)]

  command("embed", model, *reading, "--output", tmp_path / "v.npy")
  np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), loaded.embed(texts))
  assert (tmp_path / "v.ids.txt").read_text().split() == ids

  command("prepare", *reading[1:], "--tokenizer", model, "--output", tmp_path / "c", "--workers=1")
  corpus = Corpus(tmp_path / "c")
  documents = [(corpus.ids[n], " ".join(parts)) for n, parts in enumerate(documents_of(corpus))]
  assert documents == list(zip(ids, map(spaced, texts), strict=True))

  settings = {"init_from": model, "batch_size": 8, "data.encoding": encoding}
  settings |= {"data.path": path, "data.eval_path": path}
  flags = [f"--config.{key}={value}" for key, value in settings.items()]
  shown = command("inspect", "--config=finetune:multilabel", *flags, "--rows=8")
  found = {row["text"]: set(row["labels"]) for row in shown}
  assert found == {f"[CLS] {spaced(t)} [SEP]": set(x) for t, x in zip(texts, labels, strict=True)}

  pairs = [{"anchor": a, "positive": b} for a, b in zip(texts, others, strict=True)]
  found = read_views(saving.save(form, pairs, tmp_path, "pairs"), Options(encoding=encoding))
  assert [example.texts for example in found] == list(zip(texts, others, strict=True))

  triples = [(a, name, b) for a, name, b in zip(texts, ids, others, strict=True)]
  records = [{"tail": tail, "head": head, "relation": name} for head, name, tail in triples]
  data = plmx.get_config("transe").data
  data.path = data.eval_path = str(saving.save(form, records, tmp_path, "triples"))
  data.encoding = encoding
  graph = load_graph(data)
  names = graph.entities, graph.relations, graph.entities
  assert [
    tuple(x[n] for x, n in zip(names, row, strict=True)) for row in graph.splits["train"]
  ] == triples


def test_standard_input_loses_no_row(model):
  lines = [f"{toys.COLOURS[n % 3]} cat" if n % 1000 else "" for n in range(3000)]
  done = support.python("-m", "plmx", "predict", model, "--data", "-", input="\n".join(lines))
  said = list(map(json.loads, done.stdout.splitlines()))
  assert [one["line"] for one in said] == list(range(1, 3001))
  wanted = plmx.load(model).predict(lines[-3:])
  for one, other in zip(said[-3:], wanted, strict=True):
    assert one["scores"] == pytest.approx(other["scores"], abs=1e-5)


def test_a_model_reads_the_columns_that_it_was_trained_on(tmp_path, capsys):
  records = [{"Antwort": r["text"], "Farbe": r["label"]} for r in toys.records("classify", 30)]
  path = saving.save("csv", records, tmp_path)
  plmx.run(
    toys.config("classify", tmp_path, data__path=str(path), data__eval_path=None, epochs=1),
    tmp_path / "run",
  )
  (tmp_path / "new.csv").write_text("text,Antwort\nvery slowly runs,red cat\n")
  _, (said,), _ = support.command(
    capsys, "predict", tmp_path / "run", "--data", tmp_path / "new.csv"
  )
  assert said == {"line": 2, **plmx.load(tmp_path / "run").predict(["red cat"])[0]}
