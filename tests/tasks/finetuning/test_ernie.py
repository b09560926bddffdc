import json

import numpy as np
import pytest
import sklearn.metrics

import plmx
from plmx.data import tables
from plmx.data.tables.records import Options
from plmx.data.task_files import mentions
from plmx.tasks.finetuning.ernie import EntityTyping, Relation
from plmx.tasks.finetuning.metrics import loose_macro, macro_precision_and_recall
from plmx.train.trainer import make_task
from tests import ernie_toys, support
from tests.tasks.finetuning import toys as task_toys


def settings(folder, kind="entity_typing", records=None, **changes):
  """The dev file's entities are not in the training file."""
  config = task_toys.config("classify", folder, task__kind=kind)
  support.write_jsonl(folder / "train.jsonl", records or ernie_toys.typed(range(300)))
  support.write_jsonl(folder / "dev.jsonl", records or ernie_toys.typed(range(300, 400)))
  config.data.tokenizer = str(ernie_toys.write_vocabulary(folder))
  config.data.entity_vectors = str(ernie_toys.write_vectors(folder / "v.txt"))
  config.model.num_layers, config.model.entities.layout = 2, "released"
  return support.changed(config, **changes)


def rows_of(config):
  task = make_task(config)[0]
  return [row["text"] for row in task.describe(task.eval_batch(np.arange(task.eval_rows)))]


@pytest.fixture(scope="module")
def typing_run(tmp_path_factory):
  folder = tmp_path_factory.mktemp("typing")
  return folder, plmx.run(settings(folder, epochs=4), folder / "run")


def test_it_types_unseen_entities_where_bert_cannot(typing_run, tmp_path):
  config = settings(tmp_path, epochs=4, model__entities__layout="off")
  assert typing_run[1]["eval/f1"] > 0.95 and plmx.run(config, tmp_path / "run")["eval/f1"] < 0.7
  model = plmx.load(tmp_path / "run")
  assert not model.params["classifier"]["bias"].any()
  model.export(tmp_path / "hf", "hf")
  assert plmx.load(tmp_path / "hf").head == model.head


def test_the_model_predicts_scores_and_runs_in_onnx_with_its_entities(typing_run, tmp_path, capsys):
  (folder, result), model = typing_run, plmx.load(typing_run[0] / "run")
  _, (scores,), log = support.command(
    capsys, "evaluate", folder / "run", "--data", folder / "dev.jsonl"
  )
  assert scores["f1"] == result["eval/f1"] and "100% of the rows have one" in log
  record = {"sent": "a thing .", "start": 2, "end": 7}
  said = model.predict([record | {"ents": [[name, 2, 7]]} for name in ("Q398", "Q399")])
  assert [one["labels"] for one in said] == [["animal"], ["place"]]
  model.predict([record])
  assert "No row of the input has an entity" in capsys.readouterr().err

  model.export(tmp_path, "onnx")
  done = support.python(tmp_path / "run.py", "a [ENT] [[Q399|thing]] [ENT] .")
  logits = json.loads(done.stdout)["logits"]
  assert 1 / (1 + np.exp(-logits["place"])) == pytest.approx(said[1]["scores"]["place"], abs=1e-5)


def test_markers_surround_mentions_and_survive_cutting(tmp_path):
  words = ["the"] * 9 + ["things"] + ["old"] * 30 + ["a", "thing"] + ["near"] * 9
  record = {"tokens": words, "h": ["", "Q2", [[40, 41]]], "t": ["", "Q1", [[9]]]}
  config = settings(tmp_path, "relation", [record | {"label": label} for label in "ab"])
  assert rows_of(config)[0] == (
    "[CLS] the the [TL] thing⟨Q1⟩ ##s [TL] old old old [HD] a⟨Q2⟩ thing [HD] near [SEP]"
  )
  with pytest.raises(plmx.Error, match="lacks the marker #"):
    rows_of(support.changed(config, data__markers="characters"))


def test_the_threshold_and_the_ablation_take_entities_away(tmp_path):
  config = settings(tmp_path)
  for changes, has in [
    ({"data__entity_threshold": 0.4}, True),
    ({"data__entity_threshold": 0.5}, False),
    ({"data__use_entities": False}, False),
  ]:
    assert ("⟨Q" in rows_of(support.changed(config, **changes))[0]) == has


@pytest.mark.parametrize("kind", ["classify", "regress", "multilabel", "tag", "span", "choice"])
def test_every_other_kind_gets_entities_from_the_linker(kind, tmp_path, capsys):
  (tmp_path / "names.tsv").write_text("red\tQ1\nblue\tQ2\ngreen\tQ3\n")
  support.command(capsys, "anchors", tmp_path / "names.tsv", "--names", "--output", tmp_path / "a")
  config = task_toys.config(kind, tmp_path, steps=1, model__entities__layout="paper")
  config.data.entity_vectors = str(ernie_toys.write_vectors(tmp_path / "v.txt"))
  config.data.entity_linker = str(tmp_path / "a")
  config.data.tokenizer = str(
    ernie_toys.write_vocabulary(tmp_path, *task_toys.COLOURS, *task_toys.OTHERS)
  )
  rows = str(rows_of(config))
  assert all(
    rows.count(f"{colour}⟨Q{n}⟩") == rows.count(colour) > 0
    for n, colour in enumerate(task_toys.COLOURS, 1)
  )
  if kind in ("span", "choice"):  # They hand a batch to the model in ways of their own.
    result = plmx.run(config, tmp_path / "run")
    _, (scores,), log = support.command(
      capsys, "evaluate", tmp_path / "run", "--data", config.data.eval_path
    )
    scores.pop("per_label", None)
    assert "100% of the rows" in log and scores == {name: result[f"eval/{name}"] for name in scores}


def test_metrics_equal_scikit_learn():
  rng, scores = np.random.default_rng(0), sklearn.metrics.precision_recall_fscore_support
  gold, found = rng.random((2, 200, 5)) < 0.3
  precision, recall, *_ = scores(gold, found, average="samples", zero_division=0)
  want = [2 * precision * recall / (precision + recall), precision, recall]
  assert list(loose_macro(gold, found).values()) == pytest.approx(want)
  gold, found = rng.integers(6, size=200), rng.integers(2, 8, size=200)
  want = scores(gold, found, average="macro", zero_division=0)[:2]
  assert list(macro_precision_and_recall(gold, found).values()) == pytest.approx(want)


@pytest.mark.parametrize(
  "kind, name, count, first",
  [
    (EntityTyping, "open-entity/dev.json", 1998, ["She"]),
    (EntityTyping, "open-entity/ultrafine-crowd-dev.json", 1998, ["She"]),
    (EntityTyping, "figer/exp.label", 563, ["UW"]),
    (Relation, "fewrel/val_wiki.300per.json", 4800, ["Cape Girardeau Bridge", "Mississippi River"]),
    (Relation, "semeval2010-tacred-format/test.json", 2717, ["audits", "waste"]),
  ],
)
def test_real_files_have_their_counts_and_their_mentions(real_data, kind, name, count, first):
  examples = kind.read(real_data / f"tasks/{name}.xz", Options())
  assert len(examples) == count
  assert [examples[0].text[start:end] for start, end in examples[0].spans] == first


def test_the_authors_relation_layout_is_read_with_its_quirk():
  record = {
    "text": "Twain wrote it",
    "ents": [["Q1", 1, 5, 0.5], ["Q2", 12, 14, 0.5]],
    "label": "NA",
  }
  gold, tagged = mentions.related_mentions(
    tables.table_of([record, record | {"ann": [["Q7", 6, 11, 0.2]]}]), Options()
  )
  assert gold.spans == ((0, 5), (12, 14)) and [link.entity for link in gold.links] == ["Q1", "Q2"]
  assert tagged.links == (("Q7", 6, 11, 0.2),) and Relation.usual_null(["a", "NA"]) == 1


@pytest.mark.parametrize(
  "kind, record",
  [
    (EntityTyping, {"sent": "a b", "start": 2, "end": 4, "labels": []}),
    (EntityTyping, {"sent": "a b", "start": 0, "end": 1, "labels": [], "ents": [["Q", -1, 1, 1]]}),
    (Relation, {"tokens": ["a"], "h": ["", "Q", [[0]]], "t": ["", "Q", [[1]]], "label": "x"}),
  ],
)
def test_offsets_outside_the_text_are_named(kind, record, tmp_path):
  with pytest.raises(plmx.Error, match=r"bad.jsonl, line 1: the mention from .* is not inside"):
    kind.read(support.write_jsonl(tmp_path / "bad.jsonl", [record] * 2), Options())
