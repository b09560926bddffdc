import json

import jax
import numpy as np
import pytest

import plmx
from plmx.checkpoints.run_folder import BestCheckpoint, RunFolder
from plmx.train.trainer import Trainer, make_task
from tests import support
from tests.tasks.finetuning import toys

KINDS = {
  "classify": "accuracy",
  "regress": "pearson",
  "multilabel": "f1",
  "tag": "f1",
  "span": "exact_match",
  "choice": "accuracy",
}


@pytest.fixture(scope="module", params=["bert", "nezha", "xlnet"])
def backbone(request, tmp_path_factory):
  folder = tmp_path_factory.mktemp(request.param)
  changes = {"data__tokenizer_kind": "unigram"} if request.param == "xlnet" else {}
  config = toys.config("classify", folder, model__encoder=request.param, steps=1, **changes)
  plmx.run(config, folder / "run")
  return folder / "run"


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_learns_scores_predicts_and_exports_on_each_encoder(
  backbone, kind, tmp_path, capsys
):
  config, run = toys.config(kind, tmp_path, init_from=str(backbone)), tmp_path / "run"
  result = plmx.run(config, run)
  assert result[f"eval/{KINDS[kind]}"] > 0.95 and result["eval/examples"] == 37

  assert support.command(capsys, "export", run, "--format=hf", "--output", tmp_path / "hf")[0] == 0
  _, (scores,), _ = support.command(
    capsys, "evaluate", tmp_path / "hf", "--data", config.data.eval_path
  )
  scores.pop("per_label", None)
  scores.pop("spearman", None)  # Rounding makes and breaks ties in a model that fits so well.
  assert scores == pytest.approx({name: result[f"eval/{name}"] for name in scores}, abs=1e-4)

  records = toys.records(kind, 37, seed=1)
  said = plmx.load(run).predict(records)
  agrees = {
    "classify": lambda one, gold: one["label"] == gold["label"],
    "regress": lambda one, gold: abs(one["score"] - gold["score"]) < 0.25,
    "multilabel": lambda one, gold: set(one["labels"]) == set(gold["labels"]),
    "tag": lambda one, gold: one["tags"] == gold["tags"],
    "span": lambda one, gold: [one["start"]] == gold["answers"]["answer_start"],
    "choice": lambda one, gold: one["answer"] == gold["answer"],
  }[kind]
  assert sum(map(agrees, said, records)) >= 34


def test_devices_accumulation_and_a_resume_change_nothing(tmp_path):
  """With dropout, windows, two buckets and a short last batch."""
  long = support.write_jsonl(tmp_path / "long.jsonl", toys.records("tag", 21, longest=40))
  config = toys.config("tag", tmp_path, data__path=str(long), data__buckets=2, epochs=2)
  config = support.changed(config, model__dropout=0.1, eval_every=None, log_every=1)
  whole = plmx.run(config, tmp_path / "one")
  plmx.run(support.changed(config, stop_at_step=2), tmp_path / "four")
  parts = plmx.run(support.changed(config, mesh__data=4, microbatch_size=2), tmp_path / "four")
  assert parts.pop("warning", None) == whole.pop("warning", None)
  assert parts == pytest.approx(whole, rel=1e-3) and parts["eval/examples"] == 37
  losses = [support.history(tmp_path / name, "loss") for name in ("one", "four")]
  np.testing.assert_allclose(*losses, rtol=1e-3)
  assert len(support.history(tmp_path / "one", "eval/f1")) == 2


def test_the_best_weights_on_dev_are_kept_and_alone_meet_the_test_file(tmp_path, capsys):
  # Dev contradicts training, so it gets worse as the model learns.
  swap = {"red": "blue", "blue": "green", "green": "red"}
  dev = [record | {"label": swap[record["label"]]} for record in toys.records("classify", 9, 1)]
  test = support.write_jsonl(tmp_path / "test.jsonl", toys.records("classify", 21, seed=2))
  config = toys.config("classify", tmp_path, eval_every=5, steps=40, task__metric="loss")
  support.write_jsonl(tmp_path / "dev.jsonl", dev)
  config.data.test_path, run = str(test), tmp_path / "run"
  result = plmx.run(config, run)
  lines = [line for line in support.history(run) if "eval/loss" in line]
  best = min(lines, key=lambda line: line["eval/loss"])
  assert (result["best_step"], result["eval/loss"]) == (best["step"], best["eval/loss"])
  assert best["step"] < 40 and "test/" not in (run / "metrics.jsonl").read_text()
  kept, last = (
    support.command(capsys, "evaluate", model, "--data", test)[1][0]
    for model in (run, run / "checkpoints/40")
  )
  assert result["test/accuracy"] == kept["accuracy"] < last["accuracy"]
  assert json.loads((run / "result.json").read_text()) == result == plmx.run(config, run)
  support.write_jsonl(test, toys.records("classify", 20, seed=2))
  with pytest.raises(plmx.Error, match="data.test_path has other content"):
    plmx.run(config, run)


def test_a_step_that_is_met_again_after_a_crash_does_not_displace_the_best(tmp_path):
  best = BestCheckpoint(RunFolder(tmp_path), "f1")
  for step, f1 in [(1, float("nan")), (2, 0.5), (3, 0.5), (2, 0.5), (3, 0.5), (4, 0.4)]:
    best.offer(step, {"w": jax.numpy.full(2, step)}, {"eval/f1": f1})
  assert (
    best.kept == BestCheckpoint(RunFolder(tmp_path), "f1").kept == {"best_step": 3, "eval/f1": 0.5}
  )
  assert [path.name for path in (tmp_path / "best").iterdir()] == ["3"]


def test_layer_decay_scales_each_update_by_its_depth(tmp_path):
  config = toys.config("classify", tmp_path, model__num_layers=3, optimizer__layer_decay=0.5)
  config = support.changed(config, optimizer__warmup_steps=0, optimizer__weight_decay=0.0)
  trainer = Trainer(*make_task(config))
  state, frozen = trainer.init()
  before = jax.tree.map(np.array, state.params)
  after = trainer.step(state, frozen, trainer.inputs(0))[0].params
  # Adam's first step moves a weight by the whole rate.
  moves = jax.tree.map(lambda a, b: float(np.abs(a - b).max()) / 0.02, before, after)
  parts = {**moves.pop("encoder"), **moves}
  want = {"embeddings": 1 / 8, "layer_0": 1 / 4, "layer_1": 1 / 2, "layer_2": 1}
  got = {name: max(jax.tree.leaves(part)) for name, part in parts.items()}
  assert got == pytest.approx(want | {"pooler": 1, "classifier": 1}, rel=1e-2)


def test_the_rows_that_fill_a_short_batch_carry_no_weight(tmp_path):
  three = support.write_jsonl(tmp_path / "three.jsonl", toys.records("regress", 3))
  config = toys.config("regress", tmp_path, data__path=str(three), data__eval_path=str(three))
  trainer = Trainer(*make_task(config))
  state, frozen = trainer.init()
  want = trainer.evaluate(state.params, frozen).scores["eval/mse"]
  want /= np.var([record["score"] for record in toys.records("regress", 3)])
  assert trainer.step(state, frozen, trainer.inputs(0))[1]["loss"] == pytest.approx(want, rel=1e-5)


def test_a_word_counts_the_same_in_a_batch_of_short_rows_and_of_long_ones(tmp_path):
  """So with weights that stand still, an epoch's mean loss is the mean over its words."""
  short = toys.records("tag", 32, longest=3)
  long = [{"tokens": ["cat"] * 12, "tags": ["B-red"] * 12}] * 16
  path = str(support.write_jsonl(tmp_path / "both.jsonl", short + long))
  still = {"optimizer__learning_rate": 1e-12, "epochs": 1, "log_every": 1, "model__init_std": 0.5}
  config = toys.config("tag", tmp_path, data__path=path, data__eval_path=path, **still)
  by_length = {"data__batching": "by_length"}
  result = plmx.run(support.changed(config, data__buckets=2, **by_length), tmp_path / "run")
  losses = support.history(tmp_path / "run", "loss")
  assert len(losses) == 3 and np.mean(losses) == pytest.approx(result["eval/loss"], rel=1e-5)


def test_mrpc_by_length_has_little_padding_in_few_shapes(real_data):
  config = plmx.get_config("glue:mrpc")
  config.init_from = support.hub_model("google/bert_uncased_L-2_H-128_A-2")
  config.data.path, config.data.batching = str(real_data / "tasks/glue/MRPC"), "by_length"
  task, rows = make_task(config)[0], np.arange(32)
  train = [task.batch(step, rows) for step in range(task.config.steps)]
  dev = [task.eval_batch(np.minimum(start + rows, 407)) for start in range(0, 408, 32)]
  real = sum(batch["segment_ids"][batch["is_real"]].sum() for batch in train)
  assert real / sum(batch["ids"].size for batch in train) > 0.75 and len(train) == 3 * 115
  assert sum(len({batch["ids"].shape for batch in split}) for split in (train, dev)) <= 8
  assert task.for_test().eval_rows == 1725


def test_pubmedqa_trains_on_none_of_its_test_set(real_data):
  config, folder = plmx.get_config("blurb:pubmedqa"), real_data / "tasks/pubmedqa"
  config.data.path = str(folder / "ori_pqal.json.xz")
  config.data.test_path = str(folder / "test_ground_truth.json.xz")
  config.model.vocab_size = 500  # A vocabulary that cannot spell the texts would make them alike.
  task = make_task(config)[0]
  assert (task.train_rows, task.eval_rows, task.for_test().eval_rows) == (450, 50, 500)
