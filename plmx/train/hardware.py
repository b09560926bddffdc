"""What the devices can hold and compute."""

import contextlib
import ctypes
import functools
import platform
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.experimental.compilation_cache import compilation_cache

from plmx import files
from plmx.kernels.selection import best_seconds

# The makers' dense 16-bit TFLOP/s per JAX device. The first name found in `device_kind` counts.
_PEAK_TERAFLOPS = {
  "B200": 2250,
  "H100 PCIe": 756,
  "H100 NVL": 835,
  "H100": 989,
  "H200": 989,
  "A100": 312,
  "L40S": 362,
  "NVIDIA L4": 121,
  "V100": 125,
  "Tesla T4": 65,
  "TPU v2": 22.5,
  "TPU v3": 61.5,
  "TPU v4": 275,
  "TPU v5 lite": 197,
  "TPU v5": 459,
  "TPU v6 lite": 918,
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From malloc.h.
_HOST_SHARE = 0.8  # Of free memory; the rest is for the compiler, batches and checkpoints.


def enable_compilation_cache() -> None:
  """Keeps compiled steps on disk, unless the user has told JAX of another place.

  Several GPU processes keep none. They share the autotuning, and each waits a day for the others'
  parts. But only process 0 writes the cache, and a process that finds its step there tunes nothing.
  """
  if jax.process_count() > 1 and jax.default_backend() == "gpu":
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX remembers whether its first compilation used one.
  elif not jax.config.values["jax_compilation_cache_dir"]:
    jax.config.update("jax_compilation_cache_dir", str(files.cache_folder("compiled")))


def keep_freed_memory() -> None:
  """On a CPU, glibc would map and unmap a step's buffers each time, which takes a third of it.

  Only the main thread's heap can keep buffers so large. So steps must run on that thread, which JAX
  decides as it first looks for devices.
  """
  jax.config.update("jax_cpu_enable_async_dispatch", False)
  if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def describe_devices(mesh: jax.sharding.Mesh) -> str:
  return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"


def memory_limit(device: Any) -> int:
  """The bytes that one device may use."""
  if limit := (device.memory_stats() or {}).get("bytes_limit"):
    return limit
  free = psutil.virtual_memory().available
  with contextlib.suppress(OSError, ValueError):  # A container's limit, if there is one.
    free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
  return int(free * _HOST_SHARE / jax.local_device_count())


@functools.cache
def peak_flops(mesh: jax.sharding.Mesh, dtype: str) -> float:
  """The denominator of MFU: the published peak, or where none is known, a timed matrix product."""
  device = mesh.devices.flat[0]
  for name, teraflops in _PEAK_TERAFLOPS.items():
    if name in device.device_kind:
      return teraflops * 1e12 * mesh.size
  on_host = device.platform == "cpu"
  size = 1024 if on_host else 8192
  matrix = jnp.ones((size, size), "float32" if on_host else dtype, device=mesh.local_devices[0])
  chips = jax.process_count() if on_host else mesh.size  # A host's CPU devices share its cores.
  return chips * 2 * size**3 / best_seconds(lambda: matrix @ matrix)
