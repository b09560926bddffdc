"""`rowwise.bias_and_gelu` as one pass over GPU memory each way, the bias's gradient too."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from plmx.kernels import mesh, triton
from plmx.kernels.triton import Blocked, Ref, like

_ROWS, _AT_ONCE, _MOST_COLUMNS = 64, 4, 1024
_CUBIC, _SCALE = 0.044715, math.sqrt(2 / math.pi)
# Triton has no erf. This is Abramowitz and Stegun's 26.2.17, which is right to 7.5e-8.
_TAIL_RATE = 0.2316419
_TAIL: Any = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)


def _gate(y: Float[Array, "R W"], tanh_form: bool) -> tuple[Array, Array]:
  """GELU(y) / y, and the derivative of that."""
  if not tanh_form:
    density, t = jnp.exp(-0.5 * y * y) * (0.5 * _SCALE), 1 / (1 + _TAIL_RATE * jnp.abs(y))
    tail = density * t * functools.reduce(lambda total, factor: total * t + factor, _TAIL)
    return jnp.where(y < 0, tail, 1 - tail), density
  # (1 + tanh u) / 2 as a logistic. 1 - tanh² would magnify the error of tanh where it nears 1.
  gate = 1 / (1 + jnp.exp(-2 * _SCALE * y * (1 + _CUBIC * y * y)))
  return gate, 2 * _SCALE * gate * (1 - gate) * (1 + 3 * _CUBIC * y * y)


def forward(tanh_form: bool, x: Ref, bias: Ref, out: Ref) -> None:
  def visit(n: Array, _: None) -> None:
    y = x[rows := pl.ds(n * _AT_ONCE, _AT_ONCE)].astype(jnp.float32) + bias[...][None]
    out[rows] = (y * _gate(y, tanh_form)[0]).astype(out.dtype)

  lax.fori_loop(0, _ROWS // _AT_ONCE, visit, None)


def backward(tanh_form: bool, x: Ref, bias: Ref, d_out: Ref, d_x: Ref, d_bias: Ref) -> None:
  def visit(n: Array, total: Array) -> Array:
    y = x[rows := pl.ds(n * _AT_ONCE, _AT_ONCE)].astype(jnp.float32) + bias[...][None]
    gate, slope = _gate(y, tanh_form)
    d_y = d_out[rows].astype(jnp.float32) * (gate + y * slope)
    d_x[rows] = d_y.astype(d_x.dtype)
    return total + d_y

  zeros = jnp.zeros((_AT_ONCE, *d_bias.shape), jnp.float32)
  d_bias[...] = lax.fori_loop(0, _ROWS // _AT_ONCE, visit, zeros).sum(0)


def _launch(tanh_form: bool, interpret: bool, x: Array, bias: Array, d_out: Any = None) -> Any:
  columns, blocks = min(len(bias) & -len(bias), _MOST_COLUMNS), len(x) // _ROWS
  own = pl.BlockSpec((_ROWS, columns), lambda row, column: (row, column))
  inputs = [Blocked(x, own), Blocked(bias, pl.BlockSpec((columns,), lambda _, column: (column,)))]
  outputs, body = [Blocked(like(x), own)], forward if d_out is None else backward
  if d_out is not None:
    shares = jax.ShapeDtypeStruct((blocks, len(bias)), jnp.float32)
    inputs.append(Blocked(d_out, own))
    outputs.append(Blocked(shares, pl.BlockSpec((None, columns), own.index_map)))
  return triton.launch(
    functools.partial(body, tanh_form),
    inputs,
    outputs,
    name=f"bias_and_gelu_{body.__name__}",
    grid=(blocks, len(bias) // columns),
    num_warps=4,
    num_stages=2,
    interpret=interpret,
  )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _on_rows(tanh_form: bool, interpret: bool, x: Array, bias: Array) -> Array:
  return _launch(tanh_form, interpret, x, bias)[0]


def _pull_back(tanh_form: bool, interpret: bool, saved: tuple[Array, Array], d_out: Array) -> tuple:
  d_x, shares = _launch(tanh_form, interpret, *saved, d_out)
  return d_x, shares.sum(0)


_on_rows.defvjp(lambda *operands: (_on_rows(*operands), operands[2:]), _pull_back)


@functools.partial(jax.jit, static_argnames=("tanh_form", "interpret"))
def fused_bias_and_gelu(
  x: Float[Array, "B L F"],
  bias: Float[Array, "F"],
  tanh_form: bool,
  *,
  interpret: bool | None = None,
) -> Float[Array, "B L F"]:
  """GELU(x + bias). Without a GPU it runs in Pallas's interpreter."""
  interpreted = mesh.platform() != "gpu" if interpret is None else interpret

  def on_shard(x: Array, bias: Array) -> Array:
    rows = x.reshape(-1, len(bias))
    padded = jnp.pad(rows, ((0, -len(rows) % _ROWS), (0, 0)))
    return _on_rows(tanh_form, interpreted, padded, bias)[: len(rows)].reshape(x.shape)

  run: Callable = on_shard
  if mesh.is_sharded():  # The compiler cannot partition a Pallas kernel by itself.
    split = None if len(bias) % jax.sharding.get_abstract_mesh().shape[mesh.TENSOR] else mesh.TENSOR
    own = PartitionSpec(mesh.ROWS, None, split)
    run = jax.shard_map(run, in_specs=(own, PartitionSpec(split)), out_specs=own, check_vma=False)
  return run(x, bias)
