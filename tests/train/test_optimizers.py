import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from plmx.config import defaults
from plmx.kernels.mesh import AXES
from plmx.train import sharding
from plmx.train.optimizers import Optimizer
from plmx.train.schedules import Rates, make_schedule
from tests import support

GRADIENTS = [np.array([1e-3, 2e-3], np.float32), np.array([-2e-3, 1e-3], np.float32)]


def settings(**changes):
  return support.changed(defaults.training("pretrain").optimizer, **changes)


def make_optimizer(settings, schedule):
  return functools.partial(Optimizer, settings, schedule)


def descend(optimizer, params, gradients):
  """With one of ours, or of optax's."""

  def optax_step(params, state, gradient):
    updates, state = optimizer.update(gradient, state, params)
    return optax.apply_updates(params, updates), state, None

  is_ours = callable(optimizer)
  optimizer = optimizer(params) if is_ours else optimizer
  step, state, path = jax.jit(optimizer.step if is_ours else optax_step), optimizer.init(params), []
  for gradient in gradients:
    params, state, _ = step(params, state, gradient)
    path.append(params)
  return path


def layers(seed, scale=1.0):
  rng = np.random.default_rng(seed)
  shapes = {"kernel": (64, 128), "bias": (128,)}
  return {
    name: {k: (scale * size * rng.standard_normal(s)).astype("f4") for k, s in shapes.items()}
    for name, size in (("query", 0.02), ("down", 0.08))
  }


def assert_close(got, want):
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), got, want)


@pytest.mark.parametrize(
  "changes, want",
  [
    ({"bias_correction": False}, [(-0.0068343, -0.7109056), (0.1465818, -1.1008067)]),
    ({"name": "lamb_nezha"}, [(0.2560105, -0.4437041), (0.2781317, -0.5001565)]),
    ({"name": "lamb"}, [(0.2645298, -0.4352401), (0.2831070, -0.4826636)]),
  ],
)
def test_known_steps(changes, want):
  optimizer = make_optimizer(settings(**changes), lambda _: 0.1)
  path = descend(optimizer, {"w": np.array([0.3, -0.4], "f4")}, [{"w": g} for g in GRADIENTS])
  assert_close(np.array([params["w"] for params in path]), np.array(want))


def test_adamw_equals_pytorchs_with_clipping_and_undecayed_biases():
  torch = support.need("torch")
  gradients = [layers(seed) for seed in (1, 2, 3)]
  ours = descend(make_optimizer(settings(weight_decay=0.5), lambda _: 0.01), layers(0), gradients)
  theirs = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), layers(0))
  groups = [
    {"params": [layer[name] for layer in theirs.values()], "weight_decay": decay}
    for name, decay in (("kernel", 0.5), ("bias", 0))
  ]
  optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-6)
  for gradient in gradients:
    jax.tree.map(lambda w, g: setattr(w, "grad", torch.tensor(g)), theirs, gradient)
    torch.nn.utils.clip_grad_norm_(jax.tree.leaves(theirs), 1.0)
    optimizer.step()
  assert_close(ours[-1], jax.tree.map(lambda w: w.detach().numpy(), theirs))


def test_lamb_equals_optaxs_and_moves_each_tensor_by_the_rate_times_its_norm():
  gradients = [layers(seed, 1e-3) for seed in (1, 2)]
  ours = descend(make_optimizer(settings(name="lamb"), lambda _: 0.1), layers(0), gradients)
  mask = {name: {"kernel": True, "bias": False} for name in layers(0)}
  assert_close(ours, descend(optax.lamb(0.1, weight_decay=0.01, mask=mask), layers(0), gradients))
  for before, after in zip(*map(jax.tree.leaves, (layers(0), ours[0])), strict=True):
    assert np.linalg.norm(after - before) == pytest.approx(0.1 * np.linalg.norm(before), rel=1e-4)


def test_muon_equals_optaxs_on_hidden_matrices_and_adamw_elsewhere():
  def tensors(seed):
    rng = np.random.default_rng(seed)
    shapes = {"up": (16, 48), "down": (48, 16), "gate": (16, 48), "classifier": (16, 3)}
    found = {name: {"kernel": rng.normal(size=shape)} for name, shape in shapes.items()}
    found |= {"words": rng.normal(size=(16, 48)), "other_words": rng.normal(size=(16, 48))}
    return jax.tree.map(np.float32, found | layers(seed))

  def label(path, _):
    return "muon" if path[-1].key == "kernel" and path[0].key != "classifier" else "adam"

  ours = settings(name="muon", weight_decay=0.0, clip_norm=0.0, epsilon=1e-8)
  labels = jax.tree.map_with_path(label, tensors(0))
  # optax's own momentum has Adam's correction, which the authors' has not.
  muon = optax.contrib.muon(0.01, beta=0, nesterov=False, consistent_rms=0.2)
  muon = optax.chain(optax.trace(0.95, nesterov=True), muon)
  theirs = optax.partition({"muon": muon, "adam": optax.adam(0.01)}, labels)
  gradients = [tensors(1), tensors(2), tensors(3)]
  got = descend(make_optimizer(ours, lambda _: 0.01), tensors(0), gradients)
  assert_close(got, descend(theirs, tensors(0), gradients))


def test_stable_adamw_follows_its_papers_algorithm():
  """Which corrects the two decay rates, where Adam corrects the moments."""
  gradients = [layers(1, 1e-2), layers(2, 1e-2), layers(3, 1e-2), layers(4)]
  own = settings(name="stable_adamw", beta2=0.98, weight_decay=0.5, clip_norm=0.0)
  got = descend(make_optimizer(own, lambda _: 0.01), layers(0), gradients)[-1]
  for layer, name in itertools.product(layers(0), ("kernel", "bias")):
    w, mean, square = layers(0)[layer][name].astype(float), 0, 0
    for t, g in enumerate((each[layer][name] for each in gradients), start=1):
      first, second = (beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in (0.9, 0.98))
      mean, square = first * mean + (1 - first) * g, second * square + (1 - second) * g**2
      rate = 0.01 / max(1, np.sqrt(np.mean(g**2 / np.maximum(square, 1e-12))))
      w = w - rate * 0.5 * w * (name == "kernel") - rate * mean / (np.sqrt(square) + 1e-6)
    assert rate < 0.006
    assert_close(got[layer][name], w)


def test_wsd_rises_stays_and_falls():
  own = settings(learning_rate=1.0, schedule="wsd", warmup_steps=10, decay_fraction=0.4)
  schedule = make_schedule("wsd", Rates.of(own, 100))
  assert [schedule(t) for t in (5, 10, 60, 80, 100)] == pytest.approx([0.5, 1, 1, 0.5, 0])


@pytest.mark.parametrize("name", ["lamb", "lamb_nezha"])
def test_sharding_changes_no_trust_ratio(name):
  optimizer, gradients = make_optimizer(settings(name=name), lambda _: 0.1), [layers(1), layers(2)]
  mesh = Mesh(np.reshape(jax.devices(), (1, 2, 2)), AXES)
  sharded = jax.device_put(layers(0), sharding.weight_shardings(layers(0), mesh))
  assert sharded["query"]["kernel"].addressable_shards[0].data.shape == (32, 64)
  assert_close(descend(optimizer, sharded, gradients), descend(optimizer, layers(0), gradients))


@pytest.mark.parametrize("name", ["sgd", "momentum", "adagrad", "rmsprop"])
def test_the_older_optimizers_are_optaxs(name):
  theirs = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "adagrad": optax.adagrad(0.1, eps=1e-6),
    "rmsprop": optax.rmsprop(0.1, decay=0.999, eps=1e-6),
  }[name]
  ours = make_optimizer(settings(name=name, weight_decay=0.0, clip_norm=0.0), lambda _: 0.1)
  assert_close(*(descend(o, layers(0), [layers(1), layers(2)]) for o in (ours, theirs)))


@pytest.mark.parametrize("warmup", [{"warmup_steps": 20}, {"warmup_fraction": 0.2}])
def test_the_schedule_is_continuous(warmup):
  schedule = make_schedule("linear", Rates.of(settings(learning_rate=1.0, **warmup), 100))
  assert [schedule(t) for t in (0, 10, 20, 60, 100)] == pytest.approx([0, 0.5, 1, 0.5, 0])


@pytest.mark.parametrize("warmup", [0, 7, 50])
def test_the_schedules_are_optaxs(warmup):
  remaining, steps = max(30 - warmup, 1), np.arange(30)
  falls = {
    "linear": optax.linear_schedule(2, 0, remaining),
    "cosine": optax.cosine_decay_schedule(2, remaining),
    "constant": optax.constant_schedule(2),
  }
  for shape, fall in falls.items():
    want = optax.join_schedules([optax.linear_schedule(0, 2, max(warmup, 1)), fall], [warmup])
    assert_close(make_schedule(shape, Rates(2.0, warmup, warmup, 30))(steps), want(steps))


@pytest.mark.parametrize("name", ["lamb", "lamb_nezha"])
def test_stacked_tensors_move_as_each_would_alone(name):
  def vectors(seed):
    rng = np.random.default_rng(seed)
    kinds = [(f"layer_{n}", kind) for n in range(27) for kind in ("bias", "table")]
    return {
      f"{layer}_{kind}": {kind: rng.normal(0, rng.random(), 5).astype("f4")}
      for layer, kind in kinds
    }

  def depth_of(path):
    return int(path[0] == "layer_3_bias")

  own = settings(name=name, clip_norm=0.0, layer_decay=0.5, weight_decay=0.3)
  optimizer = functools.partial(Optimizer, own, lambda _: 0.1, depth_of=depth_of)
  together = descend(optimizer, vectors(0), [vectors(1), vectors(2)])[-1]
  for key in ("layer_0_bias", "layer_3_bias", "layer_9_bias", "layer_9_table"):
    first, *gradients = ({key: vectors(seed)[key]} for seed in range(3))
    assert_close(together[key], descend(optimizer, first, gradients)[-1][key])


@pytest.mark.parametrize(
  "name",
  [
    "adamw",
    "stable_adamw",
    "muon",
    "lamb",
    "lamb_nezha",
    "momentum",
    "adagrad",
    "rmsprop",
    optax.lion,
  ],
)
def test_a_step_that_is_not_finite_leaves_no_trace(name):
  optimizer, broken = make_optimizer(settings(name=name), lambda n: 0.1 + 0.1 * n), layers(1)
  broken["down"]["bias"][3] = np.inf
  got = descend(optimizer, layers(0), [broken, layers(1), broken, layers(2)])
  want = descend(optimizer, layers(0), [layers(1), layers(2)])
  jax.tree.map(np.testing.assert_array_equal, got, [layers(0), want[0], *want])
