"""The only module that names Pallas's Triton back end, which JAX has deprecated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pallas_triton
from jax.tree import unflatten

Ref = Any  # A Pallas reference to one program's block of an operand.


class Blocked(NamedTuple):
  """An operand (or the shape of a result), and the block of it that one program sees."""

  array: Any
  spec: pl.BlockSpec


def like(x: jax.Array) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _field(tree: Any, name: str) -> Any:
  return jax.tree.map(lambda x: getattr(x, name), tree, is_leaf=lambda x: isinstance(x, Blocked))


def launch(
  body: Callable[..., None],
  inputs: Sequence[Any],
  outputs: Sequence[Any],
  *,
  name: str,
  grid: tuple[int, ...],
  num_warps: int,
  num_stages: int,
  interpret: bool,
) -> Any:
  """Runs `body(*input_refs, *output_refs)` over the grid. Both are trees of `Blocked`."""
  operands, structure = jax.tree.flatten(_field(list(inputs), "array"))
  shapes, result_structure = jax.tree.flatten(_field(list(outputs), "array"))

  def kernel(*refs: Any) -> None:
    split = len(operands)
    body(*unflatten(structure, refs[:split]), *unflatten(result_structure, refs[split:]))

  results = pl.pallas_call(
    kernel,
    out_shape=shapes,
    grid=grid,
    in_specs=jax.tree.leaves(_field(list(inputs), "spec")),
    out_specs=jax.tree.leaves(_field(list(outputs), "spec")),
    compiler_params=pallas_triton.CompilerParams(num_warps=num_warps, num_stages=num_stages),
    interpret=interpret,
    name=name,
  )(*operands)
  return unflatten(result_structure, results)
