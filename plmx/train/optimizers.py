"""Optimizers and schedules, as optax chains."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from plmx.tasks.base import Tree

DepthOf = Callable[[tuple[str, ...]], int]

_DEFAULT_WARMUP_FRACTION = 0.1
_MOST_NEZHA_TRUST = 10.0


def warmup_steps(settings: Any, steps: int) -> int:
  if settings.warmup_steps is not None:
    return settings.warmup_steps
  fraction = settings.warmup_fraction
  return round(steps * (_DEFAULT_WARMUP_FRACTION if fraction is None else fraction))


def make_schedule(settings: Any, steps: int) -> optax.Schedule:
  """A linear warm-up from 0, then a fall from the peak (in BERT's code it starts lower)."""
  peak, warmup = settings.learning_rate, warmup_steps(settings, steps)
  remaining = max(steps - warmup, 1)
  fall = {
    "linear": optax.linear_schedule(peak, 0, remaining),
    "cosine": optax.cosine_decay_schedule(peak, remaining),
    "constant": optax.constant_schedule(peak),
  }[settings.schedule]
  return optax.join_schedules([optax.linear_schedule(0, peak, max(warmup, 1)), fall], [warmup])


def is_decayed(params: Tree) -> Tree:
  """True for all but biases and norm scales, which are known by name."""
  return jax.tree.map_with_path(
    lambda path, _: jax.tree_util.keystr(path[-1:], simple=True) not in ("bias", "scale"), params
  )


def _scale_by_uncorrected_adam(
  beta1: float, beta2: float, epsilon: float
) -> optax.GradientTransformation:
  """m / (sqrt(v) + epsilon), as in BERT's code."""
  adam = optax.scale_by_adam(beta1, beta2, epsilon)

  def update(gradients: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
    state = adam.update(gradients, state)[1]
    return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + epsilon), state.mu, state.nu), state

  return optax.GradientTransformation(adam.init, update)


def _scale_by_nezha_lamb(
  beta1: float, beta2: float, epsilon: float, decay: float
) -> optax.GradientTransformation:
  """LAMB (arXiv 1904.00962) as NEZHA's TensorFlow code has it.

  The step u is the standard one, but its trust ratio is min(10, |w| / |u2|), where u2 has epsilon
  inside the root and decays every tensor. At real gradient sizes u2 is far smaller than u, so the
  steps are many times those of standard LAMB: a learning rate belongs to one form.
  """
  adam = optax.scale_by_adam(beta1, beta2, epsilon)
  inside_root = optax.scale_by_adam(beta1, beta2, eps=0, eps_root=epsilon)

  def scale(w: jax.Array, g: jax.Array, u: jax.Array, u2: jax.Array, decayed: bool) -> jax.Array:
    w_norm, g_norm, u2_norm = (jnp.linalg.norm(x) for x in (w, g, u2 + decay * w))
    ratio = jnp.where(
      (w_norm > 0) & (g_norm > 0), jnp.minimum(w_norm / u2_norm, _MOST_NEZHA_TRUST), 1
    )
    return ratio * (u + decay * w if decayed else u)

  def update(gradients: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
    steps, new_state = adam.update(gradients, state)
    damped = inside_root.update(gradients, state)[0]
    return jax.tree.map(scale, params, gradients, steps, damped, is_decayed(params)), new_state

  return optax.GradientTransformation(adam.init, update)


def _scale_by_depth(decay: float, depth_of: DepthOf) -> optax.GradientTransformation:
  """Layer-wise decay of the update. XLNet's code scales the gradient, which Adam mostly undoes."""

  def scale(path: tuple, update: jax.Array) -> jax.Array:
    return update * decay ** depth_of(tuple(jax.tree_util.keystr((k,), simple=True) for k in path))

  return optax.stateless(lambda updates, _: jax.tree.map_with_path(scale, updates))


def make_optimizer(
  settings: Any, schedule: optax.Schedule, depth_of: DepthOf = lambda _: 0
) -> optax.GradientTransformation:
  """From `config.optimizer`."""
  moments = settings.beta1, settings.beta2, settings.epsilon
  decay = optax.add_decayed_weights(settings.weight_decay, is_decayed)
  adam = optax.scale_by_adam if settings.bias_correction else _scale_by_uncorrected_adam
  rule = {
    "adamw": [adam(*moments), decay],
    "lamb": [optax.scale_by_adam(*moments), decay, optax.scale_by_trust_ratio()],
    "lamb_nezha": [_scale_by_nezha_lamb(*moments, settings.weight_decay)],
    "sgd": [decay],
    "momentum": [optax.trace(settings.beta1), decay],
    "adagrad": [optax.scale_by_rss(eps=settings.epsilon), decay],
    "rmsprop": [optax.scale_by_rms(settings.beta2, settings.epsilon), decay],
  }[settings.name]
  clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
  if settings.layer_decay != 1:
    rule.append(_scale_by_depth(settings.layer_decay, depth_of))
  return optax.chain(clip, *rule, optax.scale_by_learning_rate(schedule))
