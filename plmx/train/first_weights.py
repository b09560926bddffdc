"""A new run's parameters: drawn by the task, with any pretrained ones laid over them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from plmx.tasks.base import Parameters

ByPath = dict[str, Any]
_MANY_TENSORS = 64
_MOST_BYTES_ON_ONE_DEVICE = 2 << 30


def by_path(tree: Parameters) -> ByPath:
  return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _only(traced: core.ClosedJaxpr, outputs: list[Any]) -> core.ClosedJaxpr:
  """Without the work that `outputs` do not need, such as Flax's forward pass."""
  needed, kept = set(map(id, outputs)), []
  for equation in reversed(traced.eqns):
    if not needed.isdisjoint(map(id, equation.outvars)):
      kept.append(equation)
      needed.update(map(id, equation.invars))
  about = traced.jaxpr.debug_info._replace(result_paths=None)
  return traced.replace(
    jaxpr=traced.jaxpr.replace(eqns=kept[::-1], outvars=outputs, debug_info=about)
  )


def drawn_one_by_one(
  init: Callable[[jax.Array], Any], key: jax.Array, shapes: Parameters, given: ByPath
) -> ByPath:
  """`given`, and for a deep model all else that `init` makes.

  As one program, every tensor's generator is compiled apart, which takes minutes. One operation at
  a time, each shape compiles once.
  """
  targets = by_path(shapes)
  size = sum(leaf.size * leaf.dtype.itemsize for leaf in targets.values())
  if len(targets) < _MANY_TENSORS or size > _MOST_BYTES_ON_ONE_DEVICE:
    return given
  traced = jax.make_jaxpr(lambda key: Parameters(*init(key)))(key)
  outputs = zip(targets, traced.jaxpr.outvars, strict=True)
  wanted = {path: output for path, output in outputs if path not in given}
  drawn = core.jaxpr_as_fun(_only(traced, list(wanted.values())))(key)
  return given | dict(zip(wanted, map(np.asarray, drawn), strict=True))


def put(given: ByPath, shapes: Parameters) -> ByPath:
  """On the devices, each of which gets only its shard of an array of the full shape."""
  targets = by_path(shapes)

  def one(array: np.ndarray, target: Any) -> jax.Array:
    sharding = target.sharding
    if array.shape != target.shape:
      sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])

  return {path: one(array, targets[path]) for path, array in given.items()}


def overlay(new: Parameters, given: ByPath) -> Parameters:
  def one(path: tuple, leaf: jax.Array) -> jax.Array:
    array = given.get(jax.tree_util.keystr(path))
    if array is None:
      return leaf
    array = array.astype(leaf.dtype)
    return array if array.shape == leaf.shape else leaf.at[*map(slice, array.shape)].set(array)

  return jax.tree.map_with_path(one, new)
