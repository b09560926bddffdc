"""Each hook, on four devices under accumulation, against gradient descent written out by hand."""

import jax
import numpy as np
import pytest

import plmx
from plmx.checkpoints.layout import steps_in
from plmx.train import memory
from plmx.train.trainer import Trainer, make_task
from tests import support
from tests.train import toy_tasks
from tests.train.toy_tasks import BATCH, INPUTS, RATE, START, TARGETS, toy_config


def weighted(w, x, y, numbers, step, before):
  return ((x @ w - y) ** 2 * (numbers % 5)).sum() / (numbers % 5).sum()


def frozen_and_shared(w, x, y, numbers, step, before):
  return ((x @ w * 0.5 + step - y) ** 2).mean()


def remembering(w, x, y, numbers, step, before):
  return ((x @ w + before - y) ** 2).mean()


def contrastive(w, x, y, numbers, step, before):
  return -jax.nn.log_softmax((x * w) @ (x * w).T).diagonal().mean()


def by_hand(loss):
  w, before, losses = START, 0, []
  for step in range(4):
    numbers = np.arange(BATCH) + step * BATCH
    x, y = INPUTS[numbers], TARGETS[numbers]
    value, gradient = jax.value_and_grad(loss)(w, x, y, numbers, step, before)
    w, before, losses = w - RATE * gradient, x @ w, [*losses, value]
  return losses


@pytest.mark.parametrize(
  "task, loss",
  [
    (toy_tasks.Weighted, weighted),
    (toy_tasks.FrozenAndShared, frozen_and_shared),
    (toy_tasks.Remembering, remembering),
    (toy_tasks.Contrastive, contrastive),
  ],
)
def test_hooks_survive_sharding_accumulation_and_a_change_of_both(tmp_path, task, loss):
  plmx.run(toy_config(task, microbatch_size=2, stop_at_step=2), tmp_path)
  plmx.run(toy_config(task, mesh__data=1), tmp_path)
  np.testing.assert_allclose(support.history(tmp_path, "loss"), by_hand(loss), rtol=1e-5)


def test_a_line_has_the_means_of_its_steps_even_if_the_run_stopped_among_them(tmp_path):
  """Between two lines, steps are queued ahead."""
  config, losses = toy_config(toy_tasks.Remembering, log_every=50), by_hand(remembering)
  plmx.run(config, tmp_path / "whole")
  plmx.run(support.changed(config, stop_at_step=3), tmp_path / "parts")
  plmx.run(config, tmp_path / "parts")
  assert len(losses) > 3
  for name in ("whole", "parts"):
    logged = support.history(tmp_path / name, "loss")
    np.testing.assert_allclose(logged, [losses[0], np.mean(losses[1:])], rtol=1e-5)


def test_a_tasks_config_is_frozen_and_keeps_a_users_own_values():
  config = toy_config(toy_tasks.Line, mesh__data=-1)
  with config.unlocked():
    config.task.sources = [{"weight": 2}]
  task, mesh = make_task(config)
  with pytest.raises(TypeError, match="frozen"):
    task.config.model.dtype = "float16"
  trained = Trainer(task, mesh).task.config
  assert (task.config.model.dtype, trained.model.dtype) == ("auto", "float32")
  assert (config.mesh.data, trained.mesh.data) == (-1, 4)
  assert trained.task.sources == [{"weight": 2}]


def test_the_clock_saves_between_logged_steps(tmp_path):
  changes = {"log_every": 50, "checkpoint_minutes": 1e-9, "keep_checkpoints": 9}
  plmx.run(support.changed(toy_config(toy_tasks.Weighted), **changes), tmp_path)
  assert steps_in(tmp_path / "checkpoints") == [1, 2, 3, 4]


def test_frozen_parameters_are_saved_once_and_have_no_optimizer_state(tmp_path):
  config = toy_config(toy_tasks.FrozenAndShared, optimizer__name="adamw", checkpoint_every=1)
  assert "gain" not in str(jax.tree.structure(Trainer(*make_task(config)).state_shapes))
  plmx.run(config, tmp_path)
  holders = {p.parent.name for p in tmp_path.rglob("_METADATA") if "gain" in p.read_text()}
  assert holders == {"frozen"}


def test_evaluation_counts_every_row_once(tmp_path):
  result = plmx.run(toy_config(toy_tasks.Scored, optimizer__learning_rate=0.0), tmp_path)
  assert result["eval/number"] == 18 and result["eval/in_order"] == 1
  assert result["eval/error"] == pytest.approx(((INPUTS @ START - TARGETS)[:37] ** 2).mean())


def test_an_overflow_changes_nothing_but_the_loss_scale():
  config = toy_config(toy_tasks.Overflowing, model__dtype="float16", optimizer__name="adamw")
  trainer = Trainer(*make_task(config))
  state, frozen = trainer.init()
  states = []
  for step in range(4):
    state, _ = trainer.step(state, frozen, trainer.inputs(step))
    states.append(jax.tree.map(np.array, state))
  jax.tree.map(np.testing.assert_array_equal, states[1][:2], states[2][:2])
  assert [s.guard.scale for s in states] == [2**15, 2**15, 2**14, 2**14]
  assert (states[3].params["w"] != states[2].params["w"]).all()


def test_a_resumed_run_has_its_loss_scale_and_unscales_before_clipping(tmp_path):
  config = toy_config(toy_tasks.Overflowing, model__dtype="float16", optimizer__clip_norm=99.0)
  plmx.run(support.changed(config, stop_at_step=3), tmp_path / "half")
  plmx.run(config, tmp_path / "half")
  plmx.run(support.changed(config, model__dtype="float32"), tmp_path / "full")
  assert support.history(tmp_path / "half", "loss_scale") == [2**15] * 3 + [2**14]
  assert support.history(tmp_path / "half", "loss") == support.history(tmp_path / "full", "loss")


def test_a_run_that_diverges_stops_and_says_where(tmp_path):
  with pytest.raises(plmx.Error, match="not finite .* Lower optimizer.learning_rate"):
    plmx.run(toy_config(toy_tasks.Line, optimizer__learning_rate=1e30, steps=99), tmp_path)


def test_a_loss_that_is_not_per_row_is_refused(tmp_path):
  with pytest.raises(plmx.Error, match="Averaging.forward gave error the shape"):
    plmx.run(toy_config(toy_tasks.Averaging), tmp_path)


@pytest.mark.parametrize("guess", [1, 10, 100])
@pytest.mark.parametrize("limit, size", [(10_000, 48), (400, 24), (200, 8), (100, None)])
def test_the_largest_micro_batch_is_found_from_a_wrong_estimate(guess, limit, size):
  assert memory.largest_that_fits(48, limit, 100, guess, lambda n: 100 + 10 * n) == size
