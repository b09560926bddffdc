"""Runs a Triton kernel from JAX: through jax-triton for a GPU, and elsewhere in the interpreter.

Both use inner parts of Triton, which is why `setup.cfg` pins its version.
"""

import dataclasses
import functools
import json
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array
from triton.runtime import interpreter

from plmx.kernels import mesh

_ONE_AT_A_TIME = threading.Lock()  # The interpreter's state is global, and devices are threads.


def launch(
  kernel: triton.JITFunction,
  plan: Hashable,
  inputs: Sequence[Array | np.ndarray | None],
  outputs: Sequence[Array | jax.ShapeDtypeStruct | None],
  *,
  grid: tuple[int, ...],
  warps: int = 4,
  stages: int = 1,
  flops: int = 0,
) -> list[Array]:
  """Runs `kernel(*inputs, *outputs, plan)` over the grid. Only the outputs' shapes are read.

  None stands for an array that this plan does not use. `flops` counts its matrix products.
  """
  unused = np.zeros(1, np.int32)
  arrays = [jnp.asarray(unused if x is None else x) for x in inputs]
  results = (unused if x is None else x for x in outputs)
  shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
  if mesh.platform() != "gpu":
    on_host = functools.partial(_interpret, kernel, plan, grid, shapes)
    return jax.pure_callback(on_host, shapes, *arrays)

  import jax_triton

  # For Hopper and later, Triton would write PTX that the assembler of JAX's CUDA 12 refuses.
  triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
  triton.knobs.language.default_fp_fusion = True
  triton.knobs.compilation.disable_line_info = True  # It slows both compilers down.
  # Python 3.11 has only jax-triton 0.3.
  shapes_keyword = "out_type" if jax_triton.__version_info__ >= (0, 4) else "out_shape"
  return jax_triton.triton_call(
    *arrays,
    kernel=kernel,
    plan=plan,
    name=kernel.__name__,
    grid=grid,
    num_warps=warps,
    num_stages=stages,
    compute_capability=mesh.compute_capability(),
    serialized_metadata=json.dumps({"flops": flops}).encode(),
    **{shapes_keyword: shapes},
  )


@functools.cache
def _interpreted(function: Callable) -> interpreter.InterpretedFunction:
  return interpreter.InterpretedFunction(function)


def _call_interpreted(function: triton.JITFunction, *arguments: Any, **options: Any) -> Any:
  return _interpreted(function.fn).rewrite()(*arguments, **options)


def _pointer(array: np.ndarray) -> tl.tensor:
  kind = tl.pointer_type(getattr(tl, array.dtype.name))
  return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def _interpret(
  kernel: triton.JITFunction,
  plan: Hashable,
  grid: tuple[int, ...],
  shapes: Sequence[jax.ShapeDtypeStruct],
  *arrays: Array,
) -> list[np.ndarray]:
  """TRITON_INTERPRET would hold for the whole process, and only if set before any import."""

  def storage(dtype: np.dtype) -> Any:
    return np.float32 if dtype == jnp.bfloat16 else dtype  # The interpreter garbles bfloat16.

  inputs = [np.array(x, storage(x.dtype), order="C") for x in arrays]
  # NaN shows what a kernel fails to write.
  outputs = [
    np.full(x.shape, np.nan if x.dtype != np.int32 else 0, storage(x.dtype)) for x in shapes
  ]
  # Two fifths of the time would go into checks whose results only a debug build reads.
  builder = interpreter.interpreter_builder
  unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)
  with (
    _ONE_AT_A_TIME,
    mock.patch.object(triton.JITFunction, "__call__", _call_interpreted),
    mock.patch.object(builder, "options", unchecked),
  ):
    standard_library = interpreter._patch_lang(tl.sum.fn)
    try:
      with np.errstate(over="ignore"):
        _interpreted(kernel.fn)[grid](*map(_pointer, inputs + outputs), plan=plan)
    finally:
      standard_library.restore()
  return [x.astype(shape.dtype) for x, shape in zip(outputs, shapes, strict=True)]
