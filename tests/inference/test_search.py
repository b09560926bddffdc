"""Searching, reranking and mining, against plain sorts of the same models' scores."""

import json

import numpy as np
import pytest

import plmx
from plmx.data.embeddings import keywords, ranking
from plmx.interop.export import export
from plmx.models.pooling import Pooling
from plmx.train.trainer import make_task
from tests import support
from tests.interop import toys

RNG = np.random.default_rng(0)
DOCUMENTS = list(dict.fromkeys(" ".join(RNG.choice([*"abcdefghijklmn"], 5)) for _ in range(60)))
QUERIES = [text[:5] for text in DOCUMENTS[:12]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  """An embedder, a cross-encoder, and a set in which query n finds documents n and n + 20."""
  root = tmp_path_factory.mktemp("search")
  pooling = Pooling("mean", True, prompts=(("query", "a "), ("document", "b ")))
  export(toys.model(toys.HEADS["none"], pooling), "orbax", root / "embedder")
  export(toys.model(toys.Head("sequence", ("score",), "regress")), "orbax", root / "judge")
  for name, texts in (("corpus", DOCUMENTS), ("queries", QUERIES)):
    records = [{"_id": f"{name[0]}{n}", "text": text} for n, text in enumerate(texts)]
    support.write_jsonl(root / f"{name}.jsonl", records)
  (root / "qrels").mkdir()
  lines = [f"q{n}\tc{n + more}\t1\n" for n in range(len(QUERIES)) for more in (0, 20)]
  for split in ("train", "test"):
    (root / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
  return root


@pytest.fixture(scope="module")
def scores(folder):
  """The embedder's and the cross-encoder's, of every query with every document."""
  embedder, judge = plmx.load(folder / "embedder"), plmx.load(folder / "judge")
  queries = embedder.embed(QUERIES, prompt_name="query")
  said = judge.predict([{"text_a": q, "text_b": d} for q in QUERIES for d in DOCUMENTS])
  logits = np.reshape([each["score"] for each in said], (len(QUERIES), -1))
  return queries @ embedder.embed(DOCUMENTS, prompt_name="document").T, logits


@pytest.mark.parametrize("similarity", ranking.SIMILARITIES)
def test_blocks_give_the_nearest_of_all(similarity):
  queries, documents = RNG.normal(size=(5, 4)), RNG.normal(size=(50, 4))
  want = np.argsort(-ranking.closeness(similarity, queries, documents))[:, :7]
  hits = ranking.nearest(similarity, queries, np.split(documents, [3, 4, 30]), 7)
  assert [h.numbers[np.argsort(-h.scores)].tolist() for h in hits] == want.tolist()


def test_bm25_follows_its_formula_and_finds_words_inside_chinese_and_korean():
  documents = [
    "Wings and a wing",
    "the wing OR a flap of it",
    "flap",
    "北京大学很好",
    "서울에서 왔다",
    "",
  ]
  queries = ['WING: "(', "大学", "서울", "?"]
  wing, chinese, korean, nothing = keywords.search(queries, documents, 10)
  lengths = np.array([len(keywords.terms(text).split()) for text in documents])
  counts, damping = np.array([2, 1]), 1.2 * (0.25 + 0.75 * lengths[:2] / lengths.mean())
  want = np.log(1 + (6 - 2 + 0.5) / (2 + 0.5)) * counts * 2.2 / (counts + damping)
  assert wing.numbers.tolist() == [0, 1] and wing.scores == pytest.approx(want, rel=1e-5)
  assert [x.numbers.tolist() for x in (chinese, korean, nothing)] == [[3], [4], []]


def test_reranking_sorts_the_top_by_the_cross_encoder(folder, scores, capsys, monkeypatch):
  ndcg = support.need("sklearn.metrics").ndcg_score
  monkeypatch.setattr("plmx.inference.batching._TEXTS_AT_ONCE", 16)
  flags = ["--data", folder, "--rerank", folder / "judge", "--rerank_top=15"]
  _, (found,), _ = support.command(capsys, "evaluate", folder / "embedder", *flags)
  cosines, logits = scores
  gold = sum(np.eye(*cosines.shape, more) for more in (0, 20))
  is_top = cosines >= np.sort(cosines)[:, -15:-14]
  assert found["before_reranking/ndcg_at_10"] == pytest.approx(ndcg(gold, cosines, k=10))
  assert found["ndcg_at_10"] == pytest.approx(ndcg(gold, np.where(is_top, logits, -99), k=10))
  assert found["bm25/mrr"] > 0.5 and found["documents"] == len(DOCUMENTS)

  flags[3] = folder / "embedder"
  status, _, log = support.command(capsys, "evaluate", folder / "embedder", *flags)
  assert status == 2 and "is no cross-encoder" in log


def test_a_classifier_that_cannot_rerank_searches_by_its_mean(folder, tmp_path, capsys):
  export(toys.model(toys.HEADS["sequence"]), "hf", tmp_path / "model")
  command = "evaluate", tmp_path / "model", "--task=retrieval", "--data", folder
  status, found, _ = support.command(capsys, *command)
  assert status == 0 and found == support.command(capsys, *command, "--pooling=mean")[1]


def test_a_beir_folder_and_a_file_of_documents_train_on_their_pairs(folder, tmp_path):
  def pairs(path, **changes):
    config = plmx.get_config("embedder")
    changes |= {"init_from": str(folder / "embedder"), "data.seq_len": 16, "mesh.data": 1}
    changes |= {"data.eval_path": str(folder / "qrels/test.tsv"), "data.drop_overlap": False}
    task = make_task(support.changed(config, data__path=str(path), **changes))[0]
    return sorted(tuple(row.values()) for row in task.describe(task.batch(0, np.arange(32))))

  def row(query, document):
    return f"[CLS] a {query} [SEP]", f"[CLS] b {document} [SEP]"

  want = [row(query, DOCUMENTS[n + more]) for n, query in enumerate(QUERIES) for more in (0, 20)]
  assert pairs(folder) == sorted(want)
  pages = [("c", "d e"), ("", "f g"), ("", ""), ("h", "i j")]
  path = support.write_jsonl(tmp_path / "pages.jsonl", [{"title": a, "text": b} for a, b in pages])
  assert pairs(path, data__text_columns=("title", "text")) == [row("c", "d e"), row("h", "i j")]


def test_mined_negatives_are_the_nearest_below_the_margin_and_train_both_kinds(
  folder, scores, tmp_path, capsys
):
  flags = ["--data", folder, "--output", mined := tmp_path / "mined.jsonl", "--margin=0.001"]
  support.command(capsys, "mine", folder / "embedder", *flags, "--teacher", folder / "judge")
  records = [json.loads(line) for line in mined.read_text().splitlines()]
  assert len(records) == len(QUERIES) and any(record["neg"] for record in records)
  for n, (record, cosines, logits) in enumerate(zip(records, *scores, strict=True)):
    ceiling = 0.999 * cosines[[n, n + 20]].min()
    want = [number for number in np.argsort(-cosines) if cosines[number] < ceiling][:4]
    assert record["pos"] + record["neg"] == [DOCUMENTS[number] for number in (n, n + 20, *want)]
    teachers = record["pos_scores"] + record["neg_scores"]
    assert teachers == pytest.approx(logits[[n, n + 20, *want]], abs=1e-5)

  small = {"data.path": str(mined), "data.seq_len": 16, "data.buckets": 1, "model.dropout": 0.0}
  small |= {"steps": 1, "batch_size": 4, "mesh.data": 1, "init_from": str(folder / "embedder")}
  small |= {"model.attention_dropout": 0.0, "microbatch_size": support.ONE_PASS}
  for experiment in ("embedder", "finetune:rerank"):
    config, run = support.changed(plmx.get_config(experiment), **small), tmp_path / experiment
    assert 0 < plmx.run(config, run)["eval/ndcg_at_10"] <= 1
  assert support.history(tmp_path / "embedder", "teacher_loss")[0] > 0
  plmx.load(run).export(tmp_path / "hf", "hf")
  theirs = support.need("sentence_transformers").CrossEncoder(str(tmp_path / "hf"))
  (ours,) = plmx.load(run).predict([{"query": QUERIES[0], "passage": DOCUMENTS[0]}])
  want = theirs.predict([(QUERIES[0], DOCUMENTS[0])], activation_fn=lambda x: x)
  assert ours["score"] == pytest.approx(want[0], abs=1e-5)
