"""The mesh's axes, how activations lie on them, and the device that code is being traced for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Shaped

from plmx.config.topologies import GPUS

DATA, FSDP, TENSOR = AXES = ("data", "fsdp", "tensor")
ROWS = (DATA, FSDP)  # The rows of a batch are split over both.


def _open_axes() -> dict[str, int]:
  """The sizes of the axes over which the code being traced is still to be split."""
  mesh = jax.sharding.get_abstract_mesh()
  if mesh.axis_names != AXES:
    return {}
  return {axis: size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes}


def is_sharded() -> bool:
  """Whether the code being traced runs on several devices at once."""
  return num_devices() > 1


def num_devices() -> int:
  return math.prod(_open_axes().values())


def row_shards() -> int:
  """Into how many parts the rows of the code being traced are split."""
  return math.prod(_open_axes().get(axis, 1) for axis in ROWS)


def tensor_shards() -> int:
  return _open_axes().get(TENSOR, 1)


def _spec(axes: str) -> PartitionSpec:
  rows, heads = (tuple(axis for axis in some if axis in _open_axes()) for some in (ROWS, [TENSOR]))
  return PartitionSpec(*({"B": rows, "H": heads, "F": heads}.get(axis) for axis in axes))


def per_device(function: Callable, inputs: Sequence[Any], output: str) -> Callable:
  """Runs `function` on each device's own part, since the compiler cannot partition a kernel.

  Each string names an argument's first axes. B is split with the rows, and H and F with the heads.
  """
  if not is_sharded():
    return function
  return jax.shard_map(
    function,
    in_specs=jax.tree.map(_spec, tuple(inputs)),
    out_specs=_spec(output),
    axis_names=frozenset(_open_axes()),
    check_vma=False,
  )


def summed_over_replicas(function: Callable[[Any, Any], tuple[Any, Any]]) -> Callable:
  """Runs `function` apart on each data-parallel replica, and then sums its first result over them.

  Left to itself, the compiler would exchange the gradients of every pass. The second argument and
  the second result are [passes, rows, ...] arrays.
  """
  sizes = _open_axes()
  if sizes.get(DATA, 1) == 1:
    return function

  def on_replica(shared: Any, rows: Any) -> tuple[Any, Any]:
    sums, by_row = function(shared, rows)
    return jax.lax.psum(sums, DATA), by_row

  return jax.shard_map(
    on_replica,
    in_specs=(PartitionSpec(), PartitionSpec(None, DATA)),
    out_specs=(PartitionSpec(), PartitionSpec(None, DATA)),
    axis_names=frozenset(axis for axis, size in sizes.items() if axis == DATA or size == 1),
    check_vma=False,
  )


def shard_by_row(x: Shaped[Array, "B ..."]) -> Shaped[Array, "B ..."]:
  """Pins an activation to its rows' devices, so that FSDP moves weights and not activations."""
  return jax.lax.with_sharding_constraint(x, _spec("B")) if is_sharded() else x


def shard_over_all(x: Shaped[Array, "N ..."]) -> Shaped[Array, "N ..."]:
  """Gives each device some whole entries."""
  spec = PartitionSpec(tuple(_open_axes()))
  return jax.lax.with_sharding_constraint(x, spec) if is_sharded() else x


def platform() -> str:
  """`cpu`, `gpu` or `tpu`: what the code being traced is for, which need not be here."""
  device = jax.sharding.get_abstract_mesh().abstract_device
  name = jax.default_backend() if device is None else device.platform
  return "gpu" if name in ("cuda", "rocm") else name


def compute_capability() -> int:
  """Of the NVIDIA GPU that the code being traced is for, such as 90. For any other device, 0."""
  if platform() != "gpu":
    return 0
  if jax.default_backend() != "gpu":
    kind = jax.sharding.get_abstract_mesh().abstract_device.device_kind
    return next(gpu.capability for gpu in GPUS.values() if gpu.kind == kind)
  digits = jax.local_devices()[0].compute_capability.replace(".", "")
  return int(digits) if digits.isdigit() else 0
