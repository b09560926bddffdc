"""Muon, the ramps, ELECTRA, a teacher and a user's own parts, each in a whole run."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import plmx
from plmx.interop.export import export
from plmx.train.trainer import make_task
from tests import support
from tests.interop import toys

QUICK = {"model.dropout": 0.0, "model.attention_dropout": 0.0, "data.pairs": "none"}


class Pooling(nn.Module):
  @nn.compact
  def __call__(self, x, visible, positions):
    weights = visible[:, 0] / jnp.maximum(visible[:, 0].sum(-1, keepdims=True), 1)
    return nn.Dense(x.shape[-1])(weights @ (x * jnp.cos(positions)[..., None]))


class SquaredReLU(nn.Module):
  config: object

  @nn.compact
  def __call__(self, x):
    return nn.Dense(self.config.hidden_size)(nn.relu(nn.Dense(self.config.mlp_size)(x)) ** 2)


def falling(step):
  return 1e-2 / (1 + step)


MODULES = {"attention_module": Pooling, "mlp_module": SquaredReLU, "norm_module": nn.RMSNorm}
RECIPES = {
  "muon and the ramps": {
    "optimizer.name": "muon",
    "optimizer.schedule": "wsd",
    "data.first_batch_size": 4,
    "data.growth_steps": 2,
    "data.first_mask_rate": 0.4,
    "data.mask_steps": 3,
  },
  "electra": {"task.objective": "replaced", "task.generator_width": 0.5, "model.dropout": 0.1},
  "a teacher": {"optimizer.name": "stable_adamw"},
  "your own": {
    "optimizer.name": "optax:adafactor",
    "optimizer.schedule": falling,
    **{f"model.{name}": module for name, module in MODULES.items()},
  },
}


@pytest.fixture(scope="module")
def teacher(toy_corpus, tmp_path_factory):
  tokenizer = make_task(support.small_config(toy_corpus))[0].tokenizer
  model = toys.model(toys.HEADS["masked_lm"], None, tokenizer, vocab_size=tokenizer.vocab_size + 3)
  export(model, "orbax", folder := tmp_path_factory.mktemp("teacher") / "model")
  return str(folder)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_resumes_bit_for_bit_and_is_the_same_on_four_devices(
  recipe, toy_corpus, teacher, tmp_path
):
  settings = QUICK | RECIPES[recipe] | {"task.teacher": teacher if "teacher" in recipe else None}
  config = support.small_config(toy_corpus, "bert_tiny", data__eval_rows=8, **settings)
  plmx.run(config, tmp_path / "whole")
  plmx.run(support.changed(config, stop_at_step=1), tmp_path / "parts")
  plmx.run(config, tmp_path / "parts")
  assert support.without_clocks(tmp_path / "parts") == support.without_clocks(tmp_path / "whole")
  plmx.run(support.changed(config, mesh__fsdp=2, mesh__tensor=2), tmp_path / "four")
  for key in ("loss", "eval/loss"):
    four, one = (support.history(tmp_path / name, key) for name in ("four", "whole"))
    assert four == pytest.approx(one, rel=1e-5)

  own = MODULES if recipe == "your own" else {}
  model = plmx.load(tmp_path / "whole", **own)
  assert "teacher" not in model.params
  assert model.export(tmp_path / "export", "orbax" if own else "hf")["largest_difference"] == 0
  if own:
    assert support.history(tmp_path / "whole", "learning_rate") == [*map(falling, range(4))]
    assert model.params["encoder"]["layer_0"]["attention"]["norm"].keys() == {"own"}
    with pytest.raises(plmx.Error, match="plmx runs no code that a file names. Pass it, as mlp_mo"):
      plmx.load(tmp_path / "export", **own | {"mlp_module": None})
    with pytest.raises(plmx.Error, match="Give it as model.attention_module"):
      make_task(support.small_config(toy_corpus, "bert_tiny", init_from=str(tmp_path / "whole")))
    with pytest.raises(plmx.Error, match="optimizer.schedule was"):
      plmx.run(support.changed(config, optimizer__schedule=lambda _: 0.1), tmp_path / "whole")


def test_a_growing_batch_reads_each_row_once_and_a_falling_rate_is_scored_at_15_percent(toy_corpus):
  plain = support.small_config(toy_corpus, "bert_tiny", batch_size=12, data__seq_len=40, **QUICK)
  ramps = {"first_batch_size": 2, "growth_steps": 6, "first_mask_rate": 0.5, "mask_steps": 4}
  ramps["mask_rate"] = 0.3
  task = make_task(support.changed(plain, **{f"data.{k}": v for k, v in ramps.items()}))[0]
  plain = make_task(plain)[0]
  assert [task.rows_in(step) for step in range(8)] == [2, 2, 4, 4, 8, 8, 12, 12]
  batches = [task.batch(step, np.arange(task.rows_in(step))) for step in range(8)]
  keys = np.concatenate([batch["keys"] for batch in batches])
  np.testing.assert_array_equal(keys, plain.batch(0, np.arange(52))["keys"])
  for batch, rate in zip(batches, (0.5, 0.45, 0.4, 0.35, 0.3, 0.3), strict=False):
    assert batch["is_target"].sum(1) == pytest.approx(rate * batch["segment_ids"].sum(1), abs=0.51)
  np.testing.assert_equal(task.eval_batch(np.arange(4)), plain.eval_batch(np.arange(4)))


@pytest.mark.parametrize(
  "changes, words",
  [
    ({"data.first_batch_size": 4}, "data.growth_steps is 0"),
    ({"data.first_batch_size": 3, "data.growth_steps": 2, "mesh.data": 2}, "cannot share evenly"),
    ({"task.objective": "replaced", "data.pairs": "next_sentence"}, "no use for data.pairs"),
    ({"task.objective": "permutation", "data.first_mask_rate": 0.3}, "no use for data.first_mask"),
    ({"task.objective": "replaced", "model.encoder": "deberta"}, "task.generator_width=1"),
    ({"model.mlp_module": len}, "subclass of flax.linen.Module"),
    (
      {"model.norm_module": lambda: nn.RMSNorm(), "model.encoder": "xlnet"},
      "no use for model.norm",
    ),
    ({"optimizer.name": optax.constant_schedule}, "must make an optax transformation"),
    ({"optimizer.name": "adam"}, "one of adamw"),
  ],
)
def test_what_cannot_work_is_refused_by_name(toy_corpus, tmp_path, changes, words):
  with pytest.raises(plmx.Error, match=words):
    plmx.run(support.small_config(toy_corpus, "bert_tiny", **QUICK | changes), tmp_path)
