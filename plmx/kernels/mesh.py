"""The names of the mesh axes, and how activations lie on them."""

import math

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Shaped

DATA, FSDP, TENSOR = AXES = ("data", "fsdp", "tensor")
ROWS = (DATA, FSDP)  # The rows of a batch are split over both.


def is_sharded() -> bool:
  """Whether the code being traced runs under a mesh of several devices."""
  mesh = jax.sharding.get_abstract_mesh()
  return mesh.axis_names == AXES and mesh.size > 1


def row_shards() -> int:
  """Into how many parts the rows of the code being traced are split."""
  return math.prod(jax.sharding.get_abstract_mesh().shape[a] for a in ROWS) if is_sharded() else 1


def platform() -> str:
  """`cpu`, `gpu` or `tpu`: what the code being traced is for, which need not be here."""
  device = jax.sharding.get_abstract_mesh().abstract_device
  name = jax.default_backend() if device is None else device.platform
  return "gpu" if name in ("cuda", "rocm") else name


def shard_by_row(x: Shaped[Array, "B ..."]) -> Shaped[Array, "B ..."]:
  """Pins an activation to its rows' devices, so that FSDP moves weights and not activations."""
  return jax.lax.with_sharding_constraint(x, PartitionSpec(ROWS)) if is_sharded() else x
