"""Class weights, the warning about a model with one answer, and early stopping."""

import json

import numpy as np
import pytest

import plmx
from plmx.tasks.finetuning import weighting
from plmx.train.trainer import Trainer, make_task
from tests import support
from tests.tasks.finetuning import toys


def first_loss_and_logits(kind, records, folder, weights):
  """The loss of one batch that holds all of the records, and the logits that it came from."""
  path = str(support.write_jsonl(folder / "all.jsonl", records))
  config = toys.config(kind, folder, data__path=path, task__class_weights=weights, steps=1)
  config = support.changed(config, model__init_std=0.5, batch_size=len(records), data__seq_len=64)
  trainer = Trainer(*make_task(config))
  state, frozen = trainer.init()
  task = trainer.task
  batch = task.batch(0, np.arange(len(records)))
  logits = np.array(task.kind.apply(task.module, state.params, batch, None)["logits"])
  loss = trainer.step(state, frozen, trainer.inputs(0))[1]["loss"]
  return float(loss), logits, batch, task.head.labels


def test_balanced_weights_give_the_loss_of_scikit_learn_and_pytorch(tmp_path):
  torch, utils = support.need("torch"), support.need("sklearn.utils")
  records = [r for n, r in enumerate(toys.records("classify", 40)) if r["label"] == "red" or n < 12]
  loss, logits, batch, _ = first_loss_and_logits("classify", records, tmp_path, "balanced")
  weights = utils.compute_class_weight("balanced", classes=np.arange(3), y=batch["targets"])
  assert weights.max() > 2 * weights.min()
  want = torch.nn.functional.cross_entropy(
    torch.tensor(logits), torch.tensor(batch["targets"]).long(), torch.tensor(weights).float()
  )
  assert loss == pytest.approx(float(want), rel=1e-5)


def test_an_entity_types_weight_gives_the_loss_of_pytorch(tmp_path):
  torch = support.need("torch")
  loss, logits, batch, labels = first_loss_and_logits(
    "tag", toys.records("tag", 16), tmp_path, "red=5, O=0.5"
  )
  is_word = batch["targets"] >= 0
  weights = torch.tensor([{"B-red": 5.0, "O": 0.5}.get(label, 1.0) for label in labels])
  targets = torch.tensor(batch["targets"][is_word]).long()
  want = torch.nn.functional.cross_entropy(torch.tensor(logits[is_word]), targets, weights)
  assert loss == pytest.approx(float(want), rel=1e-5)


def test_a_labels_weight_is_pytorchs_pos_weight(tmp_path):
  torch = support.need("torch")
  loss, logits, batch, labels = first_loss_and_logits(
    "multilabel", toys.records("multilabel", 16), tmp_path, "green=4"
  )
  want = torch.nn.functional.binary_cross_entropy_with_logits(
    torch.tensor(logits),
    torch.tensor(batch["targets"]).float(),
    pos_weight=torch.tensor([4.0 if label == "green" else 1.0 for label in labels]),
  )
  assert loss == pytest.approx(float(want), rel=1e-5)


@pytest.mark.parametrize(
  "setting, words",
  [("rde=2", "'rde', which is no label"), ("red=0", "above 0"), ("red", "Give balanced")],
)
def test_a_mistyped_weight_is_refused(setting, words):
  with pytest.raises(plmx.Error, match=words):
    weighting.of_classes(setting, ["red", "blue"], np.array([0, 1]))


def test_a_model_with_one_answer_is_called_out_everywhere(tmp_path, capsys):
  """The texts say nothing of their labels, so the commonest is the best answer."""
  records = [{"text": "cat", "label": "<b>" if n % 10 else "rare"} for n in range(150)]
  config, run = toys.config("classify", tmp_path, epochs=2), tmp_path / "run"
  for name in ("train.jsonl", "dev.jsonl"):
    support.write_jsonl(tmp_path / name, records)
  warning = plmx.run(config, run)["warning"]
  assert "answers '<b>' for every example" in warning and warning in capsys.readouterr().err
  assert "&lt;b&gt;&#x27; for every example" in (run / "report.html").read_text()
  assert warning in support.command(capsys, "evaluate", run, "--data", tmp_path / "dev.jsonl")[2]


def test_early_stopping_ends_a_run_at_the_same_step_however_it_is_resumed(tmp_path):
  config = toys.config("classify", tmp_path, eval_every=3, steps=40, task__metric="loss")
  # Dev contradicts training, so it gets worse as the model learns.
  swap = {"red": "blue", "blue": "green", "green": "red"}
  dev = [record | {"label": swap[record["label"]]} for record in toys.records("classify", 9, 1)]
  support.write_jsonl(tmp_path / "dev.jsonl", dev)
  whole = plmx.run(config, tmp_path / "whole")
  patient, run = support.changed(config, early_stopping=2), tmp_path / "run"
  plmx.run(support.changed(patient, stop_at_step=whole["best_step"] + 4), run)
  early = plmx.run(patient, run)
  assert early["stopped_early"] and early["step"] == whole["best_step"] + 6 < 40
  assert (early["best_step"], early["eval/loss"]) == (whole["best_step"], whole["eval/loss"])
  assert plmx.run(patient, run) == early == json.loads((run / "result.json").read_text())

  assert plmx.run(config, run) == whole  # Without the setting, it goes on to the end.
  assert support.without_clocks(run) == support.without_clocks(tmp_path / "whole")
