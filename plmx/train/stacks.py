"""Stacks a model's small tensors, so that the optimizer treats all of one kind at once."""

import collections
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from plmx.tasks.base import Tree

_LARGEST_STACKED = 4096
_MOST_IN_A_STACK = 24  # Stacks of one shape share their kernels.
_barrier = jax.lax.optimization_barrier


def _is_absent(tensor: Any) -> bool:
  """A rule that serves only some tensors has no moments for the others."""
  return isinstance(tensor, optax.MaskedNode)


class Stacks:
  """A stack stands at its first tensor's path, and None at the others'.

  Most tensors are biases and scales. One by one they would take half of the time to compile a step,
  and a thousand tiny kernels to run it. `kind_of` must tell apart the paths that the optimizer
  treats differently.
  """

  def __init__(self, params: Tree, kind_of: Callable[[tuple], Hashable]) -> None:
    leaves, self._structure = jax.tree.flatten_with_path(params)
    groups = collections.defaultdict(list)
    for number, (path, x) in enumerate(leaves):
      is_small = x.ndim < 2 or x.size < _LARGEST_STACKED
      groups[(x.shape, x.dtype, kind_of(path)) if is_small else number].append(number)
    self._groups = sorted(
      group[start : start + _MOST_IN_A_STACK]
      for group in groups.values()
      for start in range(0, len(group), _MOST_IN_A_STACK)
    )

  # The barriers keep XLA from fusing the update with each tensor's place in its stack.

  def stack(self, tree: Tree) -> Tree:
    leaves, stacks = jax.tree.leaves(tree, _is_absent), {}
    for first, *others in self._groups:
      stacks[first] = leaves[first]
      if others and not _is_absent(leaves[first]):
        tensors = _barrier([leaves[number] for number in (first, *others)])
        stacks[first] = _barrier(jnp.stack(tensors))
    return jax.tree.unflatten(self._structure, map(stacks.get, range(len(leaves))))

  def unstack(self, tree: Tree) -> Tree:
    leaves: dict[int, jax.Array] = {}
    for group, x in zip(self._groups, jax.tree.leaves(tree, _is_absent), strict=True):
      is_stack = len(group) > 1 and not _is_absent(x)
      tensors = jnp.unstack(_barrier(x)) if is_stack else [x] * len(group)
      leaves.update(zip(group, tensors, strict=True))
    return jax.tree.unflatten(self._structure, [leaves[number] for number in sorted(leaves)])

  def norms(self, tree: Tree) -> Tree:
    """Of each tensor of a stacked tree, in a shape that broadcasts over it."""
    leaves, structure = jax.tree.flatten(tree)
    squares = (
      (x * x).sum(tuple(range(1, x.ndim)), keepdims=True) if len(group) > 1 else (x * x).sum()
      for group, x in zip(self._groups, leaves, strict=True)
    )
    return jax.tree.unflatten(structure, map(jnp.sqrt, squares))
