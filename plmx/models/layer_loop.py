"""Runs a stack's layers, which all have one shape, so that a deep model compiles sooner.

The parameters keep their per-layer names in every form. A scan stacks them inside the step.
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plmx.kernels import mesh
from plmx.models.config import EncoderConfig

_FEW_LAYERS = 4


def choose_layer_loop(config: EncoderConfig) -> str:
  """A scan copies each layer's activations once more, so only the slowest compiler gets one."""
  if config.layer_loop != "auto":
    return config.layer_loop
  return "scan" if mesh.platform() == "tpu" and config.num_layers > _FEW_LAYERS else "unrolled"


def _narrowed(params: Any, dtype: str) -> Any:
  """The matrices in the type of the products, which halves what a scan has to stack."""
  return jax.tree.map_with_path(
    lambda path, x: x.astype(dtype) if path[-1].key == "kernel" else x, params
  )


def run_layers(
  config: EncoderConfig,
  layers: Sequence[nn.Module],
  x: Float[Array, "B L D"],
  shared: Any,
  own: Sequence[tuple],
) -> list[Float[Array, "B L D"]]:
  """Each layer's output, from `layer(x, shared, *own[n])`."""
  if not layers:
    return []
  states = [x]
  if config.layer_loop == "auto" or layers[0].is_initializing():  # Plain Flax, hooks and all.
    for layer, arguments in zip(layers, own, strict=True):
      states.append(layer(states[-1], shared, *arguments))
    return states[1:]
  template, params = layers[0].clone(), [layer.variables["params"] for layer in layers]

  @jax.jit  # So that it is traced and differentiated once.
  def one(x: Array, shared: Any, params: Any, arguments: tuple) -> Any:
    return template.apply({"params": params}, x, shared, *arguments)

  if config.layer_loop == "unrolled":
    for each in zip(params, own, strict=True):
      states.append(one(states[-1], shared, *each))
    return states[1:]
  stacked = jax.tree.map(
    lambda *parts: jnp.stack(parts), *zip(_narrowed(params, config.dtype), own, strict=True)
  )
  last, outputs = jax.lax.scan(lambda x, each: (one(x, shared, *each),) * 2, x, stacked)
  return [*outputs[:-1], last]
