"""Builds the encoder that a config describes."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from plmx.models.config import EncoderConfig
from plmx.models.ernie import ErnieEncoder
from plmx.models.layers import Linear, Tokens
from plmx.models.prompts import PromptedEncoder


def make_encoder(config: EncoderConfig) -> nn.Module:
  """Given `Tokens` and any row keys, it returns the embeddings, then each layer's output."""
  module = ErnieEncoder if config.entities else pkgutil.resolve_name(config.architecture.module)
  return PromptedEncoder(config, module) if config.prompts else module(config)


def example_tokens() -> Tokens:
  """Enough to make the parameters."""
  row = jnp.zeros((1, 2), jnp.int32)
  return Tokens(row, row, row + 1, row + jnp.arange(2))


@functools.lru_cache(maxsize=16)
def tensor_axes(config: EncoderConfig) -> dict[tuple[str, ...], int | None]:
  """The `tensor_axis` that each of the encoder's linear maps declares, by its matrix's path."""
  axes = {}

  def record(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    if isinstance(context.module, Linear):
      axes[*context.module.path, "kernel"] = context.module.tensor_axis
    return method(*args, **kwargs)

  encoder = make_encoder(config.with_portable_kernels)
  with nn.intercept_methods(record):
    jax.eval_shape(lambda: encoder.init(jax.random.key(0), example_tokens()))
  return axes
