"""A run that is not learning says so, and none loses its past or forgets what it was made of."""

import functools
import importlib
import json
import re
import shutil

import jax
import numpy as np
import pytest

import plmx
from plmx import user_code
from plmx.train import optimizers
from plmx.train.step import eval_step
from plmx.train.trainer import StepInputs, Trainer, make_task
from tests import support
from tests.train import toy_tasks
from tests.train.toy_tasks import toy_config


def broken_at(*steps):
  class Broken(toy_tasks.Line):
    def batch(self, step, rows):
      batch = super().batch(step, rows)
      return batch | {"x": batch["x"] * (np.inf if step + 1 in steps else 1)}

  return Broken


def test_each_skipped_step_is_named_and_counted(tmp_path, capsys):
  result = plmx.run(toy_config(broken_at(2, 5), steps=6, log_every=100), tmp_path)
  assert re.findall(r"Step (\d+) is skipped", capsys.readouterr().err) == ["2", "5"]
  assert result["skipped_steps"] == 2


@pytest.mark.parametrize(
  "steps, skipped, message",
  [
    (5, [1, 3, 4], "3 of the first 4 steps"),
    (9000, set(range(999)) - {*range(0, 999, 4)}, "51 of the first 67"),
  ],
)
def test_a_run_that_skips_most_of_its_steps_fails(tmp_path, steps, skipped, message):
  with pytest.raises(plmx.Error, match=message):
    plmx.run(toy_config(broken_at(*skipped), steps=steps), tmp_path)
  assert not (tmp_path / "result.json").exists()


def test_no_bias_of_xlnets_decays():
  names = ["content_bias", "distance_bias", "type_bias", "bias", "scale", "type_vectors", "kernel"]
  decayed = optimizers.is_decayed({"attention": dict.fromkeys(names, 0)})["attention"]
  assert [name for name in names if decayed[name]] == ["type_vectors", "kernel"]


@pytest.mark.parametrize("dtype, is_exact", [("float32", True), ("bfloat16", False)])
def test_float32_products_ask_for_all_their_bits(toy_corpus, dtype, is_exact):
  changes = {"model.dtype": dtype, "microbatch_size": 8, "optimizer.name": "muon"}
  trainer = Trainer(*make_task(support.small_config(toy_corpus, **changes)))
  batch, params = trainer.task.batch(0, np.arange(8)), trainer.state_shapes.params
  scoring = jax.jit(functools.partial(eval_step, trainer.task))
  with jax.set_mesh(trainer.mesh):
    scored = scoring.lower(params, trainer.frozen_shapes, batch, None)
  for lowered in (trainer.lowered_step(StepInputs(batch, None, 0)), scored):
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert {"precision = [HIGHEST, HIGHEST]" in line for line in products} == {is_exact}


@pytest.mark.parametrize("stop", [None, 2])
def test_a_run_whose_checkpoints_are_gone_keeps_its_history(tmp_path, stop):
  result = plmx.run(toy_config(toy_tasks.Line, stop_at_step=stop), tmp_path)
  history = support.history(tmp_path)
  shutil.rmtree(tmp_path / "checkpoints")
  if stop:
    with pytest.raises(plmx.Error, match="history up to step 2, but no checkpoint"):
      plmx.run(toy_config(toy_tasks.Line), tmp_path)
  else:
    assert plmx.run(toy_config(toy_tasks.Line), tmp_path) == result
  assert support.history(tmp_path) == history


def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path, monkeypatch):
  with monkeypatch.context() as patch:
    patch.setattr("plmx.checkpoints.run_folder.Checkpoints.save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
      plmx.run(toy_config(toy_tasks.Line), tmp_path)
  plmx.run(toy_config(toy_tasks.Line), tmp_path)
  assert support.history(tmp_path, "step") == [1, 2, 3, 4] and (tmp_path / "checkpoints/4").is_dir()


def test_a_checkpoint_without_checksums_is_damaged(tmp_path):
  plmx.run(toy_config(toy_tasks.Line, stop_at_step=2), tmp_path)
  (tmp_path / "checkpoints/2/checksums.json").unlink()
  with pytest.raises(plmx.Error, match="checksums.json is missing"):
    plmx.run(toy_config(toy_tasks.Line), tmp_path)


class Spoilt(toy_tasks.Line):
  """It starts from the answer, and a large weight decay takes it away."""

  eval_rows, best_by = 8, "loss"

  def pretrained(self, shapes):
    return self.Parameters({"w": np.load(self.config.weights)})

  def eval_batch(self, rows):
    return toy_tasks.rows_at(rows)


def spoilt(folder, weights, **changes):
  np.save(folder / "w.npy", np.array(weights, np.float32))
  config = toy_config(Spoilt, optimizer__weight_decay=5.0, **changes)
  with config.unlocked():
    config.weights = str(folder / "w.npy")
  return config


def test_the_weights_that_a_run_started_from_can_be_its_best(tmp_path):
  plmx.run(spoilt(tmp_path, [1, -2, 3], stop_at_step=1), tmp_path / "run")
  result = plmx.run(spoilt(tmp_path, [1, -2, 3]), tmp_path / "run")
  assert result["best_step"] == 0 and result["eval/loss"] < 1e-10
  assert support.history(tmp_path / "run", "eval/loss")[-1] > 0.1


def test_runs_from_other_weights_under_one_name_are_not_taken_for_seeds(tmp_path, capsys):
  plmx.run(spoilt(tmp_path, [1, 2, 3], stop_at_step=1), tmp_path / "runs/0")
  for seed, weights in enumerate(([1, 2, 3], [1, 2, 3], [1, 2, 4])):
    plmx.run(spoilt(tmp_path, weights, seed=seed), tmp_path / f"runs/{seed}")
  flags = tmp_path / "runs", "--output", tmp_path / "comparison.html"
  groups = support.command(capsys, "report", *flags)[1][0]["groups"]
  assert sorted(len(group["runs"]) for group in groups) == [1, 2]
  assert len({group["settings"]["init_from (content)"] for group in groups}) == 2


OWN_CODE = """
import functools
from plmx.data.pretraining.masking import choose_tokens
from plmx.data.pretraining.pairs import SingleSegments as Built
from plmx.tasks.finetuning.classify import Classify
from plmx.tasks.objectives.masked import MaskedLM

def helper():  # A comment.
  return 1

class Base(MaskedLM):
  def unused(self):
    return helper()

class Objective(Base):
  pass

class Pairs(Built):
  @property
  def unused(self):
    return [helper() for _ in range(2)]

class Kind(Classify):
  @staticmethod
  def unused():
    return helper()

def choose(candidates, random, count):
  return helper() and choose_tokens(candidates, random)

masking, TASK = functools.partial(choose, count=1), Kind
"""


@pytest.mark.parametrize("name", ["Objective", "Pairs", "TASK", "masking"])
def test_a_hash_covers_the_code_that_an_object_reaches_and_no_comment(tmp_path, monkeypatch, name):
  def hashes(source):
    (tmp_path / "own_code.py").write_text(source)
    return user_code.fingerprints(
      "key", getattr(importlib.reload(importlib.import_module("own_code")), name)
    )

  monkeypatch.syspath_prepend(tmp_path)
  monkeypatch.setattr("sys.dont_write_bytecode", True)
  first = hashes(OWN_CODE)
  assert first == hashes(OWN_CODE.replace("A comment.", "Another.")) and not any(
    "plmx" in key for key in first
  )
  changed = hashes(OWN_CODE.replace("return 1", "return 100"))
  assert [key for key in first if first[key] != changed[key]] == ["key's own_code:helper"]


@pytest.mark.parametrize("key, name", [("task.objective", "Objective"), ("data.pairs", "Pairs")])
def test_a_run_refuses_to_resume_with_other_code(toy_corpus, tmp_path, monkeypatch, key, name):
  monkeypatch.syspath_prepend(tmp_path)
  monkeypatch.setattr("sys.dont_write_bytecode", True)
  (tmp_path / f"own_{name}.py").write_text(OWN_CODE)
  config = support.small_config(toy_corpus, **{key: f"own_{name}:{name}"}, stop_at_step=1)
  plmx.run(config, tmp_path / "run")
  (tmp_path / f"own_{name}.py").write_text(OWN_CODE.replace("return 1", "return 100"))
  importlib.reload(importlib.import_module(f"own_{name}"))
  with pytest.raises(plmx.Error, match=f"{key}'s own_{name}:helper has changed"):
    plmx.run(config, tmp_path / "run")


def test_a_run_on_the_sample_resumes_with_its_own_entity_vectors(tmp_path, monkeypatch):
  config = support.small_config(
    None, "ernie_tiny", data__path=None, data__seq_len=64, model__num_layers=2
  )
  plmx.run(support.changed(config, stop_at_step=1), tmp_path)
  monkeypatch.setattr("plmx.data.knowledge.vectors.cached", None)  # They would differ by machine.
  assert plmx.run(config, tmp_path)["step"] == 4
  assert json.loads((tmp_path / "config.json").read_text())["data"]["entity_vectors"] is None
