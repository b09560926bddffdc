"""Optimizers, as optax chains."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float

from plmx import plugins
from plmx.config.defaults import Config
from plmx.errors import Error
from plmx.tasks.base import Tree
from plmx.train import muon
from plmx.train.stacks import Stacks

DepthOf = Callable[[tuple[str, ...]], int]
Flag = Bool[ArrayLike, ""]
Norms = Callable[[Tree], Tree]

_MOST_NEZHA_TRUST = 10.0


def _names(path: tuple) -> tuple[str, ...]:
  return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _decays(path: tuple) -> bool:
  """True for all but biases and norm scales, which are known by name."""
  name = "".join(_names(path[-1:]))
  return name not in ("bias", "scale") and not name.endswith("_bias")


def is_decayed(params: Tree) -> Tree:
  return jax.tree.map_with_path(lambda path, _: _decays(path), params)


def _is_hidden(path: tuple) -> bool:
  """True for linear maps but a head's last, which are known by name. Tables are no such maps."""
  *_, layer, name = "", "", *_names(path)
  return name == "kernel" and layer != "classifier" and not layer.endswith("_head")


def _only_if(moves: Flag, rule: optax.GradientTransformation) -> optax.GradientTransformation:
  """Keeps the rule's state as it is in a step that is skipped."""

  def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
    updates, new_state = rule.update(updates, state, params)
    return updates, optax.tree.where(moves, new_state, state)

  return optax.GradientTransformation(rule.init, update)


def _from_moments(
  settings: Config, moves: Flag, direction: Callable[[optax.ScaleByAdamState, Tree], Tree]
) -> optax.GradientTransformation:
  """Updates Adam's moments, and steps in `direction(moments, params)`.

  That reads the moments as they are stored, which lets XLA write them in place as it goes.
  """
  adam = _only_if(moves, optax.scale_by_adam(settings.beta1, settings.beta2))

  def update(gradients: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
    state = adam.update(gradients, state)[1]
    return direction(state, params), state

  return optax.GradientTransformation(adam.init, update)


def _adam_steps(
  settings: Config,
  moments: optax.ScaleByAdamState,
  *,
  corrected: bool = True,
  inside_root: bool = False,
) -> Tree:
  """m / (sqrt(v) + epsilon). BERT's code does not correct the moments for starting at 0."""
  mean_scale, square_scale = (
    1 / (1 - beta**moments.count) if corrected else 1.0 for beta in (settings.beta1, settings.beta2)
  )

  def step(mean: jax.Array, square: jax.Array) -> jax.Array:
    if inside_root:
      return mean * mean_scale / jnp.sqrt(square * square_scale + settings.epsilon)
    return mean * mean_scale / (jnp.sqrt(square * square_scale) + settings.epsilon)

  return jax.tree.map(step, moments.mu, moments.nu)


def _stable_adamw(settings: Config, moves: Flag, norms: Norms) -> optax.GradientTransformation:
  """AdamW, slowed for a tensor whose gradients outgrow their second moments (arXiv 2304.13013)."""
  adam = _from_moments(settings, moves, lambda moments, _: _adam_steps(settings, moments))

  def update(gradients: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
    steps, state = adam.update(gradients, state)
    correction = 1 - settings.beta2**state.count

    def ratio(g: Array, square: Array) -> Array:
      return g * jax.lax.rsqrt(jnp.maximum(square / correction, settings.epsilon**2))

    def slowed(path: tuple, u: Array, w: Array, norm: Array) -> Array:
      root_mean_square = norm * (norm.size / u.size) ** 0.5
      return (u + settings.weight_decay * w * _decays(path)) / jnp.maximum(root_mean_square, 1)

    ratios = norms(jax.tree.map(ratio, gradients, state.nu))
    return jax.tree.map_with_path(slowed, steps, params, ratios), state

  return optax.GradientTransformation(adam.init, update)


def _muon(settings: Config, moves: Flag) -> optax.GradientTransformation:
  """Muon for the hidden matrices, with Nesterov's momentum, and Adam for all else."""

  def orthogonalise(momenta: Tree, _: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(momenta)
    return optax.tree.scale(
      settings.muon_scale, jax.tree.unflatten(structure, muon.orthogonalised(leaves))
    )

  def labels(tree: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: "muon" if _is_hidden(path) else "adam", tree)

  momentum = _only_if(moves, optax.trace(settings.muon_momentum, nesterov=True))
  adam = _from_moments(settings, moves, lambda moments, _: _adam_steps(settings, moments))
  rules = {"muon": optax.chain(momentum, optax.stateless(orthogonalise)), "adam": adam}
  return optax.partition(rules, labels)


def _own_rule(name: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
  rule = plugins.load_custom("optimizer.name", name)(schedule)
  if not isinstance(rule, optax.GradientTransformation):
    raise Error(
      f"optimizer.name gave {rule!r:.60}, but must make an optax transformation from the schedule, "
      "as optax.lion does."
    )
  return rule


def _scale_by_trust_ratio(norms: Norms) -> optax.GradientTransformation:
  """LAMB's |w| / |u|, or 1 if either is 0."""

  def scale(u: jax.Array, u_norm: jax.Array, w_norm: jax.Array) -> jax.Array:
    return u * jnp.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, 1)

  return optax.stateless(lambda us, ws: jax.tree.map(scale, us, norms(us), norms(ws)))


def _nezha_lamb_steps(
  settings: Config, norms: Norms, g_norms: Tree, moments: optax.ScaleByAdamState, params: Tree
) -> Tree:
  """LAMB (arXiv 1904.00962) as NEZHA's TensorFlow code has it.

  The step u is the standard one, but its trust ratio is min(10, |w| / |u2|), where u2 has epsilon
  inside the root and decays every tensor. At real gradient sizes u2 is far smaller than u, so the
  steps are many times those of standard LAMB: a learning rate belongs to one form.
  """
  decay, steps = settings.weight_decay, _adam_steps(settings, moments)
  damped = optax.tree.add_scale(_adam_steps(settings, moments, inside_root=True), decay, params)

  def scale(path: tuple, u: Array, w: Array, w_norm: Array, g_norm: Array, u2_norm: Array) -> Array:
    trust = jnp.minimum(w_norm / u2_norm, _MOST_NEZHA_TRUST)
    return jnp.where((w_norm > 0) & (g_norm > 0), trust, 1) * (
      u + decay * w if _decays(path) else u
    )

  return jax.tree.map_with_path(scale, steps, params, norms(params), g_norms, norms(damped))


def _scale_by_depth(decay: float, depth_of: DepthOf) -> optax.GradientTransformation:
  """Layer-wise decay of the update. XLNet's code scales the gradient, which Adam mostly undoes."""

  def scale(path: tuple, update: jax.Array) -> jax.Array:
    return update * decay ** depth_of(_names(path))

  return optax.stateless(lambda updates, _: jax.tree.map_with_path(scale, updates))


def _global_norm(norms: Tree) -> Float[Array, ""]:
  return jnp.linalg.norm(jnp.concatenate([norm.ravel() for norm in jax.tree.leaves(norms)]))


class Optimizer:
  """From `config.optimizer`, for parameters of the shapes of `params`."""

  def __init__(
    self, settings: Config, schedule: optax.Schedule, params: Tree, depth_of: DepthOf = lambda _: 0
  ) -> None:
    def kind_of(path: tuple) -> Hashable:
      # These rules must see each tensor as it is.
      if plugins.is_custom(settings.name) or (settings.name == "muon" and _is_hidden(path)):
        return path
      return _decays(path), 0 if settings.layer_decay == 1 else depth_of(_names(path))

    self._settings, self._schedule, self._depth_of = settings, schedule, depth_of
    self._stacks = Stacks(params, kind_of)

  def _chain(
    self, moves: Flag, g_norms: Tree, shrink: Float[ArrayLike, ""]
  ) -> optax.GradientTransformation:
    """For one step, whose gradients have these norms and are to be multiplied by `shrink`."""
    settings, norms = self._settings, self._stacks.norms
    by_depth = []
    if settings.layer_decay != 1:
      by_depth.append(_scale_by_depth(settings.layer_decay, self._depth_of))
    if plugins.is_custom(settings.name):
      own = _only_if(moves, _own_rule(settings.name, self._schedule))
      return optax.chain(optax.scale(shrink), own, *by_depth)
    decay = optax.add_decayed_weights(settings.weight_decay, is_decayed)
    corrected = settings.bias_correction or settings.name == "lamb"
    adam = _from_moments(
      settings, moves, lambda m, _: _adam_steps(settings, m, corrected=corrected)
    )
    nezha = functools.partial(_nezha_lamb_steps, settings, norms, g_norms)
    rules = {
      "adamw": [adam, decay],
      "stable_adamw": [_stable_adamw(settings, moves, norms)],
      "muon": [_muon(settings, moves), decay],
      "lamb": [adam, decay, _scale_by_trust_ratio(norms)],
      "lamb_nezha": [_from_moments(settings, moves, nezha)],
      "sgd": [decay],
      "momentum": [_only_if(moves, optax.trace(settings.beta1)), decay],
      "adagrad": [_only_if(moves, optax.scale_by_rss(eps=settings.epsilon)), decay],
      "rmsprop": [_only_if(moves, optax.scale_by_rms(settings.beta2, settings.epsilon)), decay],
    }
    rule = plugins.load("optimizer.name", settings.name, rules)
    rate = _only_if(moves, optax.scale_by_learning_rate(self._schedule))
    return optax.chain(optax.scale(shrink), *rule, *by_depth, rate)

  def init(self, params: Tree) -> Tree:
    return self._chain(True, None, 1.0).init(params)

  def step(
    self, params: Tree, state: Tree, gradients: Tree, is_sound: Flag = True
  ) -> tuple[Tree, Tree, Float[Array, ""]]:
    """The new parameters and state, and the gradient's norm before clipping.

    Nothing moves unless the step `is_sound` and that norm is finite.
    """
    stacks, most = self._stacks, self._settings.clip_norm
    params, gradients = stacks.stack(params), stacks.stack(gradients)
    norm = _global_norm(g_norms := stacks.norms(gradients))
    moves = is_sound & jnp.isfinite(norm)
    chain = self._chain(moves, g_norms, most / jnp.maximum(norm, most) if most else 1.0)

    def over_moments(function: Callable[[Tree], Tree], state: Tree) -> Tree:
      if plugins.is_custom(self._settings.name):  # Nothing is stacked, and its state may be any.
        return state
      return optax.tree.map_params(chain, function, state, is_leaf=lambda _: True)

    updates, state = chain.update(gradients, over_moments(stacks.stack, state), params)
    params = optax.tree.where(moves, optax.apply_updates(params, updates), params)
    return stacks.unstack(params), over_moments(stacks.unstack, state), norm
