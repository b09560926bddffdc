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
  return jax.sharding.AbstractMesh((2, 2, 2), mesh.AXES, abstract_device=h100)
