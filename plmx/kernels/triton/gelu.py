"""`rowwise.bias_and_gelu` as one pass over GPU memory each way, the bias's gradient too."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from plmx.kernels import mesh
from plmx.kernels.triton import tiles
from plmx.kernels.triton.launch import launch
from plmx.kernels.triton.tiles import LOG2_E, Index, Pointer, Tile

_FORWARD_ROWS = 16
_BACKWARD_ROWS = 256  # More, since each of its programs writes a partial sum.
_COLUMNS, _STEP = tl.constexpr(256), tl.constexpr(16)
_CUBIC, _SCALE = tl.constexpr(0.044715), tl.constexpr(math.sqrt(2 / math.pi))


@dataclasses.dataclass(frozen=True)
class _Plan:
  rows: int
  width: int
  own_rows: int
  tanh_form: bool


@triton.jit
def _reciprocal(x: Tile) -> Tile:
  """Of a positive number, in two instructions. A division takes more, and so would set the pace."""
  return tl.rsqrt(x * x)


@triton.jit
def _gate(y: Tile, plan: tl.constexpr) -> tuple[Tile, Tile]:
  """GELU(y) / y, and the derivative of that."""
  if plan.tanh_form:
    # (1 + tanh u) / 2 as a logistic. 1 - tanh² would magnify the error of tanh where it nears 1.
    gate = _reciprocal(1 + tl.exp2(y * (1 + y * y * _CUBIC) * (-2 * _SCALE * LOG2_E)))
    return gate, gate * (1 - gate) * (1 + y * y * (3 * _CUBIC)) * (2 * _SCALE)
  else:
    # Abramowitz and Stegun's 26.2.17, which is right to 7.5e-8 at half the cost of erf.
    density = tl.exp2(y * y * (-0.5 * LOG2_E)) * (0.5 * _SCALE)
    t = _reciprocal(1 + 0.2316419 * tl.abs(y))
    series = (
      ((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782
    ) * t + 0.31938153
    tail = density * t * series
    return tl.where(y < 0, tail, 1 - tail), density


@triton.jit
def _columns(plan: tl.constexpr) -> tuple[Tile, Tile]:
  return tiles.span(tl.program_id(1) * _COLUMNS, _COLUMNS, plan.width)


@triton.jit
def _block(step: Index, plan: tl.constexpr) -> tuple[Tile, Tile]:
  """The offsets of some of this program's rows, and which of them exist."""
  rows = tl.program_id(0) * plan.own_rows + step * _STEP + tl.arange(0, _STEP)
  columns, is_column = _columns(plan)
  offsets = rows[:, None].to(tl.int64) * plan.width + columns[None, :]
  return offsets, (rows < plan.rows)[:, None] & is_column[None, :]


@triton.jit
def bias_and_gelu_forward(xs: Pointer, biases: Pointer, outs: Pointer, plan: tl.constexpr) -> None:
  columns, is_column = _columns(plan)
  bias = tl.load(biases + columns, is_column, 0.0)[None, :]
  for step in range(plan.own_rows // _STEP):
    offsets, mask = _block(step, plan)
    y = tl.load(xs + offsets, mask, 0.0).to(tl.float32) + bias
    gate, _slope = _gate(y, plan)
    tl.store(outs + offsets, (y * gate).to(outs.dtype.element_ty), mask)


@triton.jit
def bias_and_gelu_backward(
  xs: Pointer, biases: Pointer, d_outs: Pointer, d_xs: Pointer, shares: Pointer, plan: tl.constexpr
) -> None:
  columns, is_column = _columns(plan)
  bias = tl.load(biases + columns, is_column, 0.0)[None, :]
  d_bias = tl.full((_STEP, _COLUMNS), 0, tl.float32)
  for step in range(plan.own_rows // _STEP):
    offsets, mask = _block(step, plan)
    y = tl.load(xs + offsets, mask, 0.0).to(tl.float32) + bias
    gate, slope = _gate(y, plan)
    d_y = tl.load(d_outs + offsets, mask, 0.0).to(tl.float32) * (gate + y * slope)
    tl.store(d_xs + offsets, d_y.to(d_xs.dtype.element_ty), mask)
    d_bias += d_y
  tl.store(shares + tl.program_id(0) * plan.width + columns, tl.sum(d_bias, 0), is_column)


def _plan(x: Array, tanh_form: bool, own_rows: int) -> tuple[_Plan, tuple[int, int]]:
  rows, width = x.size // x.shape[-1], x.shape[-1]
  own_rows = tiles.rows_for(rows, own_rows)
  grid = triton.cdiv(rows, own_rows), triton.cdiv(width, _COLUMNS.value)
  return _Plan(rows, width, own_rows, tanh_form), grid


def _forward(tanh_form: bool, x: Array, bias: Array) -> tuple[Array, tuple]:
  plan, grid = _plan(x, tanh_form, _FORWARD_ROWS)
  return launch(bias_and_gelu_forward, plan, [x, bias], [x], grid=grid, warps=8)[0], (x, bias)


def _backward(tanh_form: bool, saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
  plan, grid = _plan(saved[0], tanh_form, _BACKWARD_ROWS)
  outputs: list = [saved[0], jax.ShapeDtypeStruct((grid[0], plan.width), jnp.float32)]
  d_x, shares = launch(bias_and_gelu_backward, plan, [*saved, d_out], outputs, grid=grid, warps=8)
  return d_x, shares.sum(0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bias_and_gelu(tanh_form: bool, x: Array, bias: Array) -> Array:
  return _forward(tanh_form, x, bias)[0]


_bias_and_gelu.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnames="tanh_form")
def bias_and_gelu(
  x: Float[Array, "B L F"], bias: Float[Array, "F"], tanh_form: bool
) -> Float[Array, "B L F"]:
  """GELU(x + bias)."""
  features = "" if len(bias) % mesh.tensor_shards() else "F"
  on_device = functools.partial(_bias_and_gelu, tanh_form)
  return mesh.per_device(on_device, (f"BL{features}", features), f"BL{features}")(x, bias)
