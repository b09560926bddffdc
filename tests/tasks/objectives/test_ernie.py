import json
import shutil

import numpy as np
import pytest

import plmx
from plmx.data.pretraining import masking
from plmx.data.pretraining.masking import Candidates
from plmx.data.random import RowRandom
from plmx.models.heads import LMOutput
from plmx.train.trainer import Trainer, make_task
from tests import ernie_toys, support


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  return tmp_path_factory.mktemp("entities")


def task_of(folder, **changes):
  return make_task(ernie_toys.pretraining(folder, **changes))[0]


def test_each_mention_gives_one_entity_on_its_first_piece(folder):
  task = task_of(folder, data__pairs="none", data__seq_len=128, data__max_entities=24)
  batch, table = task.batch(0, np.arange(8)), task.knowledge.vectors
  lines = (folder / "pages.jsonl").read_text().splitlines()
  for n, row in enumerate(task.describe(batch)):
    mentions = json.loads(lines[int(row["documents"][0][1:])])["mentions"]
    numbers = [int(mention["entity"][5:]) for mention in mentions]
    want = [(2 + m // 2 * 6 + m % 2 * 2, e) for m, e in enumerate(numbers) if e < ernie_toys.COUNT]
    found = zip(batch["mention_positions"][n], batch["entities"][n], strict=True)
    assert [(at, e) for at, e in found if e >= 0] == want and f"Q{want[0][1]}⟩" in row["text"]
  is_shown = batch["entity_positions"] > 0
  np.testing.assert_array_equal(
    batch["entity_vectors"][is_shown], table.array[batch["shown_entities"][is_shown]]
  )


def test_corruption_has_its_rates_and_targets_are_the_originals(folder):
  task = task_of(folder, batch_size=2000)
  batch, shared = task.batch(0, np.arange(2000)), task.shared(0)
  is_real = batch["entities"] >= 0
  corruptions, shown, original = (
    batch[x][is_real] for x in ("entity_corruptions", "shown_entities", "entities")
  )
  for corruption, rate in enumerate([0.05, 0.15, 0.8]):
    assert (
      abs(np.mean(corruptions == corruption) - rate)
      < 4 * (rate * (1 - rate) / len(corruptions)) ** 0.5
    )
  assert (shown == original)[corruptions == 2].all() and np.mean(
    (shown == original)[corruptions == 0]
  ) < 0.02
  assert not batch["entity_positions"][is_real][corruptions == 1].any()
  assert not batch["entity_vectors"][is_real][corruptions == 1].any()
  targets = shared["vectors"][batch["entity_targets"][is_real]]
  np.testing.assert_array_equal(targets, task.knowledge.vectors.array[original])
  assert shared["is_candidate"].sum() == len(set(original))


@pytest.mark.parametrize("candidates", ["batch", "row"])
def test_an_undecided_head_has_the_loss_of_guessing(folder, candidates):
  task = task_of(folder, task__entity_candidates=candidates)
  batch = task.batch(3, np.arange(8))
  batch["entity_corruptions"][0] = -1  # A row with nothing to predict.
  points = np.zeros((*batch["entities"].shape, ernie_toys.WIDTH))
  result = LMOutput(None, None, extra=points)
  losses = task.extension.score(result, batch, task.shared(3)).losses["entity_loss"]
  sizes = [len(set(row) - {-1}) for row in batch["entities"]]
  size = sizes if candidates == "row" else len(set(batch["entities"].flat) - {-1})
  want = np.log(size) * (batch["entity_corruptions"] >= 0).sum(1)
  np.testing.assert_allclose(losses, want, rtol=1e-5)


def test_devices_and_accumulation_change_no_loss(folder):
  def losses(**changes):
    mixed = {"model__encoder": "nezha", "data__pairs": "linked", "data__masking": "entity"}
    trainer = Trainer(*make_task(ernie_toys.pretraining(folder, batch_size=16, **mixed, **changes)))
    state, history = support.take_steps(trainer, *trainer.init(), range(4))
    scores = trainer.evaluate(state.params, None).scores
    return [*(metrics["entity_loss"] for metrics in history), scores["eval/entity_loss"]]

  sharded = losses(mesh__data=2, mesh__fsdp=2, microbatch_size=2, model__remat="layers")
  np.testing.assert_allclose(sharded, losses(), rtol=0, atol=1e-4)


def test_entity_masking_takes_a_mention_whole(folder):
  corpus = task_of(folder).corpora.train[0].corpus
  corpus.mention_starts, corpus.mention_stops = np.array([1, 2]), np.array([5, 3])  # Nested.
  sources, yes = np.tile(np.arange(8), (200, 1)), np.ones((200, 8), bool)
  candidates = Candidates(sources, yes, yes, np.full(200, 5), sources, corpus)
  chosen = masking.choose_entities(candidates, RowRandom.of(0, np.arange(200)))
  assert set(chosen[:, 1:5].sum(1)) == {0, 4} and (chosen[:, 5] != chosen[:, 6]).any()


def test_a_run_resumes_keeps_its_table_once_and_exports(folder, tmp_path):
  config = ernie_toys.pretraining(folder, checkpoint_every=2, model__encoder="nezha")
  run = tmp_path / "run"
  whole = plmx.run(config, tmp_path / "whole")
  plmx.run(support.changed(config, stop_at_step=2), run)
  other = ernie_toys.write_vectors(tmp_path / "other.txt", seed=1)
  with pytest.raises(plmx.Error, match="data.entity_vectors has other content"):
    plmx.run(support.changed(config, data__entity_vectors=str(other)), run)
  assert plmx.run(config, run) == whole and whole["eval/entities"] > 3

  model = plmx.load(run)
  table = np.loadtxt(folder / "v.txt", usecols=range(1, 9), dtype=np.float32)
  np.testing.assert_array_equal(model.saved.knowledge.vectors.array, table)
  assert len(list(run.rglob("vectors.npy"))) == 1
  model.export(tmp_path / "hf", "hf")
  model.export(tmp_path / "orbax", "orbax")
  assert model.export(tmp_path / "onnx", "onnx", max_length=40)["largest_difference"] < 1e-4
  shutil.rmtree(run)
  for name in ("orbax", "hf"):
    assert plmx.load(tmp_path / name).saved.knowledge.rows(["Page_7", "Q3"]).tolist() == [7, 3]

  fewer = ernie_toys.write_vectors(tmp_path / "fewer.txt", count=9)
  for path, words in {other: "other values", fewer: "another list of entities"}.items():
    with pytest.raises(plmx.Error, match=words):
      make_task(
        support.changed(config, init_from=str(tmp_path / "orbax"), data__entity_vectors=str(path))
      )


@pytest.mark.parametrize(
  "changes, words",
  [
    ({"data__entity_titles": None}, "No entity that .* has a vector.*data.entity_titles"),
    ({"data__entity_vectors": None}, "no entity vectors"),
    ({"data__entity_vectors": "nowhere"}, "nowhere holds no entity vectors"),
    ({"data__min_entities": 50}, "Lower data.min_entities"),
    ({"model__entities__num_heads": 3}, "no multiple of model.entities.num_heads"),
  ],
)
def test_mistakes_are_named(folder, changes, words):
  with pytest.raises(plmx.Error, match=words):
    task_of(folder, **changes)


def test_a_corpus_without_mentions_is_refused(folder, toy_corpus):
  with pytest.raises(plmx.Error, match="has no mentions of entities"):
    task_of(folder, data__path=str(toy_corpus), data__tokenizer=None)


def test_the_tiny_experiment_makes_vectors_from_the_sample(capsys):
  _, rows, log = support.command(capsys, "inspect", "--config=ernie_tiny")
  assert "BUILT-IN SAMPLE" in log and any("⟨" in row["text"] for row in rows)
