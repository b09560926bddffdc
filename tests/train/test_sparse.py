import jax
import numpy as np
import pytest

import plmx
from plmx.checkpoints import graph_run
from plmx.tasks.base import Context
from plmx.train.trainer import Trainer, make_task
from tests import support
from tests.tasks.test_transe import config_of

FEW = {"batch_size": 8, "task.negatives": 3, "optimizer.warmup_fraction": None}
FEW |= {"optimizer.sparse": True}


def trainer_of(folder, variant, **changes):
  return Trainer(*make_task(config_of(folder, variant, **FEW | changes)))


def test_without_moments_or_decay_it_equals_the_dense_update(tmp_path):
  tables = []
  for changes in ({"optimizer.sparse": False}, {"mesh.data": 2, "microbatch_size": 2}):
    trainer = trainer_of(tmp_path, "margin", optimizer__clip_norm=0.5, **changes)
    state, history = support.take_steps(trainer, *trainer.init(), range(6))
    tables.append(jax.device_get((state.params, [metrics["grad_norm"] for metrics in history])))
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *tables)


def test_adamw_moves_only_the_rows_in_use_by_the_whole_tables_gradient(tmp_path):
  changes = {"schedule": "constant", "warmup_steps": 0, "weight_decay": 0.1}
  trainer = trainer_of(tmp_path, "softmax", **{f"optimizer.{k}": v for k, v in changes.items()})
  task, (state, frozen), settings = trainer.task, trainer.init(), trainer.config.optimizer
  want = jax.tree.map(lambda x: np.array(x, float), state.params)
  means, squares = jax.tree.map(np.zeros_like, want), jax.tree.map(np.zeros_like, want)

  @jax.jit
  @jax.grad
  def gradient(params, batch, shared):
    return task.forward(params, batch, Context(True, None, shared, None)).losses["loss"].mean()

  for step in range(1, 7):
    batch, shared = task.batch(step - 1, np.arange(8)), task.shared(step - 1)
    used = np.union1d(batch["triples"][:, ::2], shared)
    assert len(used) < len(want["entities"]) / 3
    for name, whole in gradient(want, batch, shared).items():
      rows, b1, b2 = used if name == "entities" else slice(None), settings.beta1, settings.beta2
      g = np.array(whole, float)[rows]
      means[name][rows] = m = b1 * means[name][rows] + (1 - b1) * g
      squares[name][rows] = v = b2 * squares[name][rows] + (1 - b2) * g * g
      update = m / (1 - b1**step) / (np.sqrt(v / (1 - b2**step)) + settings.epsilon)
      want[name][rows] -= settings.learning_rate * (update + 0.1 * want[name][rows])
  state, _ = support.take_steps(trainer, state, frozen, range(6))
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), state.params, want)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_step_makes_no_copy_of_the_table(tmp_path, fsdp):
  trainer = trainer_of(tmp_path, "softmax", mesh__fsdp=fsdp)
  trainer.task._sizes, trainer.task.graph.entities[:] = (100_000, 4), [""] * 100_000
  trainer = Trainer(trainer.task, trainer.mesh)
  table = trainer.state_shapes.params["entities"]
  scratch = trainer.compiled_step(trainer.inputs(0)).memory_analysis().temp_size_in_bytes
  assert table.shape[0] == 100_000 and scratch < table.size * 4 / 20


def test_a_large_graph_is_updated_sparsely_and_resumes_bit_for_bit(tmp_path, monkeypatch):
  config = config_of(tmp_path, **FEW | {"steps": 4, "optimizer.sparse": None})
  assert make_task(config)[0].config.optimizer.sparse is False
  monkeypatch.setattr("plmx.tasks.transe._MOST_UPDATED_WHOLE", 10)
  assert make_task(config)[0].config.optimizer.sparse is True
  plmx.run(support.changed(config, stop_at_step=2), tmp_path / "broken")
  assert plmx.run(config, tmp_path / "broken") == plmx.run(config, tmp_path / "whole")
  tables = (graph_run.read_run(tmp_path / name)[2] for name in ("broken", "whole"))
  jax.tree.map(np.testing.assert_array_equal, *tables)
