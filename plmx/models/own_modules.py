"""Fits a user's Flax modules into the block. They see plain arrays, and nothing of plmx's."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from plmx import plugins
from plmx.errors import Error
from plmx.models.config import EncoderConfig


def apply(config: EncoderConfig, name: str, x: Float[Array, "B L D"], *more: Array) -> Array:
  """The module that the setting `name` holds, as a part of the calling one."""
  key, module = f"model.{name}", plugins.load_custom(f"model.{name}", getattr(config, name))
  if not (isinstance(module, type) and issubclass(module, nn.Module)):
    raise Error(f"{key} is {module!r:.60}, but it must be a subclass of flax.linen.Module.")
  given = {"config": config} if "config" in module.__dataclass_fields__ else {}
  result = module(**given, name="own")(x, *more)
  if jnp.shape(result) != x.shape:
    raise Error(f"{key} gave the shape {jnp.shape(result)}, but must keep its input's, {x.shape}.")
  return result.astype(config.dtype)
