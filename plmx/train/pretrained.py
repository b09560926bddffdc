"""Lays given weights over new ones. They are arguments of the compiled function, not constants."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from plmx.tasks.base import Parameters

ByPath = dict[str, Any]


def by_path(tree: Parameters) -> ByPath:
  return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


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
