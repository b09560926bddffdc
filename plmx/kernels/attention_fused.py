"""Fused attention: the kernel for the platform, run on each device's own rows and heads."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from plmx.kernels import attention_gpu, attention_tpu, mesh
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import LearnedDistances, Sinusoids
from plmx.kernels.tuning import DEFAULT, Tuning


@functools.partial(jax.jit, static_argnames=("interpret", "platform", "tuning"))
def fused_attention(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  value: Float[Array, "B Lk H K"],
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  relative: Sinusoids | LearnedDistances | None = None,
  dropout: AttentionDropout | None = None,
  *,
  interpret: bool | None = None,
  platform: str | None = None,
  tuning: Tuning = DEFAULT,
) -> Float[Array, "B Lq H K"]:
  """Attention that never writes an [L, L] array. On a CPU it runs in Pallas's interpreter."""
  if isinstance(relative, LearnedDistances):
    raise TypeError("Learned relative positions have only the reference form.")
  on_gpu: Callable = functools.partial(attention_gpu.attend, tuning=tuning)
  attend: Callable = functools.partial(
    attention_tpu.attend if (platform or mesh.platform()) == "tpu" else on_gpu,
    relative=relative,
    interpret=mesh.platform() == "cpu" if interpret is None else interpret,
  )
  if mesh.is_sharded():  # The compiler cannot partition a Pallas kernel by itself.
    vectors, segments = PartitionSpec(mesh.ROWS, None, mesh.TENSOR), PartitionSpec(mesh.ROWS)
    specs = (vectors, vectors, vectors, segments, segments, PartitionSpec(mesh.ROWS, mesh.TENSOR))
    attend = jax.shard_map(attend, in_specs=specs, out_specs=vectors, check_vma=False)
  return attend(query, key, value, query_segments, key_segments, dropout)
