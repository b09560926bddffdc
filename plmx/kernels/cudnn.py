"""cuDNN's attention, through JAX. It has neither NEZHA's term nor plmx's dropout."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from plmx.kernels import mesh
from plmx.kernels.attention import visible_keys


@functools.partial(jax.jit, static_argnames="window")
def attend(
  query: Float[Array, "B Lq H K"],
  key: Float[Array, "B Lk H K"],
  value: Float[Array, "B Lk H K"],
  query_segments: Int[Array, "B Lq"],
  key_segments: Int[Array, "B Lk"],
  relative: None = None,
  dropout: None = None,
  *,
  window: int | None = None,
) -> Float[Array, "B Lq H K"]:
  """Segments and windows go in as a dense mask. Without a GPU, JAX's own form stands in."""
  if relative is not None or dropout is not None:
    raise TypeError("cuDNN's attention takes no relative positions and no dropout.")

  def on_device(vectors: tuple[Array, Array, Array], segments: tuple[Array, Array]) -> Array:
    visible = visible_keys(*segments, window)
    # Its backward pass takes a mask only for even lengths.
    query, key, value = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in vectors)
    mask = jnp.pad(visible, [(0, 0), (0, 0), *((0, size % 2) for size in visible.shape[2:])])
    sees_any = mask.any(-1, keepdims=True)
    out = jax.nn.dot_product_attention(
      query,
      key,
      value,
      mask=mask | ~sees_any,
      implementation="cudnn" if mesh.platform() == "gpu" else "xla",
    )
    return jnp.where(sees_any.swapaxes(1, 2), out, 0)[:, : visible.shape[2]]

  run = mesh.per_device(on_device, ("BLH", "B"), "BLH")
  return run((query, key, value), (query_segments, key_segments))
