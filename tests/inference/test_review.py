"""Scores by label, the report of mistakes, and gold answers beside predictions."""

import html
import re

import numpy as np
import pytest

from plmx.data.review import Line, Mark, Mistake, Review
from plmx.inference import report
from plmx.interop.export import export
from plmx.models.heads import Head
from plmx.models.pooling import Pooling
from tests import support
from tests.interop import toys

RNG = np.random.default_rng(0)
ODD = "<b>&서울北"  # Few unknown tokens, or the text would be refused.
TEXTS = [" ".join([*RNG.choice([*"abcdefghijklmn"], 12), ODD]) for _ in range(40)]
CLASSES, TAGS = ("<i>no", "是", "예"), ("O", "B-<x>", "I-<x>", "B-인", "I-인")


def evaluated(saved, records, folder, capsys, *flags):
  """The scores, the report, and the predictions."""
  export(saved, "orbax", folder / "model")
  given = folder / "model", "--data", support.write_jsonl(folder / "data.jsonl", records), *flags
  status, results, log = support.command(capsys, "evaluate", *given, "--report", folder / "r.html")
  assert status == 0, log
  page = (folder / "r.html").read_text()
  assert not re.search("<b>|<i>|<x>", page) and html.escape(ODD) in re.sub(
    "<small>.*?</small>|<[^>]*>", "", page
  )
  said = support.command(capsys, "predict", *given)[1] if saved.head.task else []
  return results[0], page, said


def assert_same_scores(per_label, theirs):
  theirs = {
    name: each for name, each in theirs.items() if " avg" not in name and name != "accuracy"
  }
  assert per_label.keys() == theirs.keys()
  for label, each in theirs.items():
    assert list(per_label[label].values()) == pytest.approx(list(each.values()))


def model(head):
  """With a last layer that is centred, so that its answers differ from text to text."""
  saved = toys.model(head)
  saved.params["classifier"]["kernel"] *= 10
  saved.params["classifier"]["bias"] *= 0
  return saved


def test_classes_score_as_in_scikit_learn_and_the_least_likely_gold_comes_first(tmp_path, capsys):
  gold = RNG.choice(CLASSES, len(TEXTS)).tolist()
  records = [{"text": text, "label": label} for text, label in zip(TEXTS, gold, strict=True)]
  scores, page, said = evaluated(
    model(Head("sequence", CLASSES, "classify")), records, tmp_path, capsys
  )
  found = [one["label"] for one in said]
  assert [one["gold"] for one in said] == gold
  metrics = support.need("sklearn.metrics")
  theirs = metrics.classification_report(gold, found, output_dict=True, zero_division=0)
  assert_same_scores(scores["per_label"], theirs)
  cells = re.findall(r'<td style="[^"]*">(\d*)</td>', page)
  assert [int(n or 0) for n in cells] == metrics.confusion_matrix(gold, found).ravel().tolist()
  wrong = [one for one in said if one["label"] != one["gold"]]
  wrong.sort(key=lambda one: one["scores"][one["gold"]])
  assert re.findall(r"data.jsonl, line (\d+)", page) == [str(one["line"]) for one in wrong]


def test_sets_of_labels_score_as_in_scikit_learn(tmp_path, capsys):
  gold = RNG.random((len(TEXTS), 3)) < 0.5
  records = [
    {"text": text, "labels": np.array(CLASSES)[on].tolist()}
    for text, on in zip(TEXTS, gold, strict=True)
  ]
  scores, _, said = evaluated(
    model(Head("sequence", CLASSES, "multilabel")), records, tmp_path, capsys
  )
  assert [one["gold"] for one in said] == [record["labels"] for record in records]
  found = [np.isin(CLASSES, one["labels"]) for one in said]
  theirs = support.need("sklearn.metrics").classification_report(
    gold, found, target_names=CLASSES, output_dict=True, zero_division=0
  )
  assert_same_scores(scores["per_label"], theirs)


def test_entities_score_as_in_seqeval(tmp_path, capsys):
  gold = RNG.choice(TAGS, (len(TEXTS), 13)).tolist()
  records = [{"tokens": text.split(), "tags": tags} for text, tags in zip(TEXTS, gold, strict=True)]
  scores, page, said = evaluated(model(Head("tagging", TAGS, "tag")), records, tmp_path, capsys)
  seqeval = support.need("seqeval.metrics")
  theirs = seqeval.classification_report(gold, [one["tags"] for one in said], output_dict=True)
  assert_same_scores(scores["per_label"], theirs)
  assert 0 < scores["f1"] < 1 and '<mark class="wrong">' in page and "<mark>" in page
  words = TEXTS[0].split()
  assert [(entity["type"], entity["text"]) for entity in said[0]["gold"]] == [
    (kind, " ".join(words[first : last + 1]))
    for kind, first, last in seqeval.sequence_labeling.get_entities(gold[0])
  ]


def question(n, text):
  answers = {"text": [text[2:5]], "answer_start": [2]}
  return {"question": "a b", "context": text, "answers": answers}, [text[2:5]]


@pytest.mark.parametrize(
  "head, record, words",
  [
    (Head("span", task="span"), question, "<small>gold</small>"),
    (Head("sequence", ("score",), "regress"), lambda n, x: ({"text": x, "score": n}, n), "line 8<"),
    (
      Head("choice", task="choice"),
      lambda n, x: ({"question": x, "options": ["a", "b c"], "answer": "AB"[n % 2]}, "AB"[n % 2]),
      "Confusions",
    ),
  ],
)
def test_the_other_kinds_report_their_mistakes(head, record, words, tmp_path, capsys):
  records, gold = zip(*(record(n, text) for n, text in enumerate(TEXTS[:8])), strict=True)
  _, page, said = evaluated(toys.model(head), records, tmp_path, capsys)
  assert words in page and "The worst mistakes" in page
  assert tuple(one["gold"] for one in said) == gold


def test_a_reranker_and_an_embedder_report_theirs(tmp_path, capsys):
  records = [
    {"query": a[:5], "pos": [a], "neg": [b]} for a, b in zip(TEXTS, TEXTS[32:], strict=False)
  ]
  (tmp_path / "a").mkdir()
  export(toys.model(Head("sequence", ("score",), "rerank")), "orbax", tmp_path / "a/model")
  flags = (
    "--data",
    support.write_jsonl(tmp_path / "a/d.jsonl", records),
    "--report",
    tmp_path / "a/r",
  )
  _, (scores,), _ = support.command(capsys, "evaluate", tmp_path / "a/model", *flags)
  failed = round(2 * len(records) * (1 - scores["mrr"]))
  assert (tmp_path / "a/r").read_text().count("Relevant, rank 2") == failed > 0

  pairs = [{"sentence1": TEXTS[n], "sentence2": TEXTS[n + 1], "score": n} for n in range(8)]
  _, page, _ = evaluated(toys.model(toys.HEADS["none"], Pooling()), pairs, tmp_path, capsys)
  assert "Density by gold score" in page and page.count("<th>Cosine</th>") == 8


def test_a_model_with_one_answer_is_called_out(tmp_path, capsys):
  saved = toys.model(Head("sequence", CLASSES, "classify"))
  saved.params["classifier"]["bias"][1] = 100
  export(saved, "orbax", tmp_path / "model")

  def log_of(labels):
    records = [{"text": "a b", "label": label} for label in labels]
    data = support.write_jsonl(tmp_path / "data.jsonl", records)
    return support.command(capsys, "evaluate", tmp_path / "model", "--data", data)[2]

  assert "answers '是' for every example" in log_of(CLASSES)
  assert "every example" not in log_of(CLASSES[1:2] * 3)


def test_a_long_text_is_cut_to_what_is_near_its_marks_and_many_labels_are_listed():
  text = "x" * 5000 + "<here>" + "y" * 5000
  mistake = Mistake(1.0, "<place>", [Line("Text", text, [Mark(5000, 5006), Mark(5003, 5007)])])
  confusions = {(str(n), str(n + 1)): n + 1 for n in range(40)}
  page = report.page("<title>", {}, Review([mistake], "that fail", confusions))
  assert f" … {'x' * 200}<mark>&lt;here&gt;</mark><mark>y</mark>{'y' * 200} … " in page
  assert "<tr><td>39</td><td>40</td><td>40</td></tr>" in page and "<place>" not in page
