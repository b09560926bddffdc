"""Compiles a program's Triton kernels side by side. Lowering it would take them one by one."""

import gc
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.extend import core


def _triton_calls(jaxpr: Any, seen: set[int]) -> Iterator[core.JaxprEqn]:
  for equation in jaxpr.eqns:
    if equation.primitive.name == "triton_kernel_call":
      yield equation
    for inner in equation.params.values():
      if hasattr(inner, "eqns") and id(inner) not in seen:
        seen.add(id(inner))
        yield from _triton_calls(inner, seen)


def _lower(call: core.JaxprEqn) -> None:
  operands: list[Any] = [x.aval for x in call.invars]
  shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
  alone = jax.jit(lambda *arrays: call.primitive.bind(*arrays, **call.params))
  alone.trace(*shapes).lower(lowering_platforms=("cuda",))


def compile_kernels(jaxpr: core.ClosedJaxpr) -> None:
  """jax-triton keeps what it has compiled, for the rest of the process."""
  calls = {repr(call.params): call for call in _triton_calls(jaxpr, set())}
  if not calls:
    return
  largest_first = sorted(calls.values(), key=lambda call: -len(call.invars))
  # Triton uses Python's parser, which in 3.11 fails if garbage is collected with two threads in it.
  gc.disable()
  try:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
      list(pool.map(_lower, largest_first))
  finally:
    gc.enable()
