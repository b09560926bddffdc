"""ELECTRA's objective, beside transformers' generator and discriminator."""

import jax
import numpy as np
import pytest
import scipy.special
from flax.traverse_util import flatten_dict, unflatten_dict

from plmx.interop.hf.electra import ELECTRA
from plmx.interop.hf.family import linear
from plmx.tasks.base import Context, configured
from plmx.tasks.objectives import replaced
from plmx.train.trainer import make_task
from tests import support


def in_transformers(name, config, tokenizer, params, head):
  torch, transformers = support.need("torch"), support.need("transformers")
  settings = transformers.ElectraConfig(**ELECTRA.write_config(config, tokenizer))
  model, ours = getattr(transformers, name)(settings).eval(), flatten_dict(params, sep="/")
  tensors = {w.theirs: w.to_theirs(ours[w.ours]) for w in (*ELECTRA.encoder(config), *head)}
  missing, extra = model.load_state_dict({k: torch.tensor(v) for k, v in tensors.items()}, False)
  assert not extra and set(missing) <= {"generator_lm_head.weight"}
  return model


def test_both_losses_are_those_of_transformers(toy_corpus, monkeypatch):
  torch, rng = support.need("torch"), np.random.default_rng(0)
  config = support.small_config(toy_corpus, "electra_tiny", task__generator_width=0.5)
  task = configured(make_task(config)[0], {"model.dtype": "float32"})
  shapes = jax.eval_shape(task.init, jax.random.key(0)).trainable
  params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f4"), shapes)
  batch = task.batch(0, np.arange(8))
  guesses = np.where(rng.random(batch["targets"].shape) < 0.3, batch["targets"], 9)
  monkeypatch.setattr(replaced, "sample", lambda *_: guesses)
  losses = jax.jit(lambda: task.forward(params, batch, Context(False, None, None, None)).losses)()
  got = {name: x.sum() / task.weights(batch)[name].sum() for name, x in losses.items()}

  rows, slots = np.nonzero(batch["is_target"])
  masked = rows, batch["target_positions"][rows, slots]
  labels, shown, is_replaced = (
    np.full_like(batch["ids"], -100),
    batch["ids"].copy(),
    0 * batch["ids"],
  )
  labels[masked], shown[masked] = batch["targets"][rows, slots], guesses[rows, slots]
  is_replaced[masked] = shown[masked] != labels[masked]
  tables = {k: v for k, v in flatten_dict(params).items() if k[1] == "embeddings" and len(k) == 3}
  generator = unflatten_dict(flatten_dict(params["generator"]) | tables)
  words = ELECTRA.heads(task.generator.config)[0].weights
  detector = linear("discriminator_predictions.dense", "detector")
  detector += linear("discriminator_predictions.dense_prediction", "detector_head")
  for name, factor, (kind, config, *weights), ids, targets in (
    ("generator", 1, ("MaskedLM", task.generator.config, generator, words), batch["ids"], labels),
    ("detection", 50, ("PreTraining", task.encoder_config, params, detector), shown, is_replaced),
  ):
    model = in_transformers(f"ElectraFor{kind}", config, task.tokenizer, *weights)
    ids, mask, targets = (torch.tensor(x).long() for x in (ids, batch["segment_ids"], targets))
    want = factor * model(ids, mask, labels=targets).loss.item()
    assert got[f"{name}_loss"] == pytest.approx(want, rel=1e-5)


def test_the_guesses_follow_the_generators_softmax():
  logits, count = np.float32([2, 0, -1, 1, -30]), 40_000
  seeds = np.random.default_rng(0).integers(2**32, size=(1, count), dtype=np.uint32)
  guesses = replaced.sample(np.tile(logits, (1, count, 1)), seeds)[0]
  shares = np.bincount(guesses, minlength=5) / count
  np.testing.assert_allclose(shares, scipy.special.softmax(logits), atol=0.01)
