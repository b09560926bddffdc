import jax
import numpy as np
import pytest

from plmx.kernels import mesh


def four_devices():
  devices = jax.devices("cpu")
  if len(devices) < 4:
    pytest.skip("needs four CPU devices")
  return jax.sharding.Mesh(np.array(devices[:4]).reshape(1, 2, 2), mesh.AXES)


def eight_h100s():
  h100 = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
  as_in_training = (jax.sharding.AxisType.Auto,) * 3
  return jax.sharding.AbstractMesh((2, 2, 2), mesh.AXES, as_in_training, abstract_device=h100)


def cuda_kernels(function, *inputs):
  """The Triton calls in `function`, lowered for one H100 with 16-bit arrays."""

  def shape(x):
    is_wide = x.dtype == np.float32 and x.ndim > 2
    return jax.ShapeDtypeStruct(x.shape, jax.numpy.bfloat16 if is_wide else x.dtype)

  with jax.sharding.use_abstract_mesh(eight_h100s().update(axis_sizes=(1, 1, 1))):
    traced = jax.jit(function).trace(*jax.tree.map(shape, inputs))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
  return [line for line in text.splitlines() if "custom_call" in line and "triton" in line]
