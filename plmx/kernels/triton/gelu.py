"""`rowwise.bias_and_gelu` as one pass over GPU memory each way, the biases' gradients too."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from plmx.kernels import mesh
from plmx.kernels.rowwise import Gate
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
  has_gate: bool


@triton.jit
def _reciprocal(x: Tile) -> Tile:
  """Of a positive number, in two instructions. A division takes more, and so would set the pace."""
  return tl.rsqrt(x * x)


@triton.jit
def _share(y: Tile, plan: tl.constexpr) -> tuple[Tile, Tile]:
  """GELU(y) / y, and the derivative of that."""
  if plan.tanh_form:
    # (1 + tanh u) / 2 as a logistic. 1 - tanh² would magnify the error of tanh where it nears 1.
    share = _reciprocal(1 + tl.exp2(y * (1 + y * y * _CUBIC) * (-2 * _SCALE * LOG2_E)))
    return share, share * (1 - share) * (1 + y * y * (3 * _CUBIC)) * (2 * _SCALE)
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
def _load_bias(biases: Pointer, plan: tl.constexpr) -> Tile:
  columns, is_column = _columns(plan)
  return tl.load(biases + columns, is_column, 0.0)[None, :]


@triton.jit
def _store_sum(sums: Pointer, d_bias: Tile, plan: tl.constexpr) -> None:
  """This program's part of a bias's gradient."""
  columns, is_column = _columns(plan)
  tl.store(sums + tl.program_id(0) * plan.width + columns, tl.sum(d_bias, 0), is_column)


@triton.jit
def bias_and_gelu_forward(
  xs: Pointer,
  biases: Pointer,
  gates: Pointer,
  gate_biases: Pointer,
  outs: Pointer,
  plan: tl.constexpr,
) -> None:
  bias = _load_bias(biases, plan)
  if plan.has_gate:
    gate_bias = _load_bias(gate_biases, plan)
  for step in range(plan.own_rows // _STEP):
    offsets, mask = _block(step, plan)
    y = tl.load(xs + offsets, mask, 0.0).to(tl.float32) + bias
    share, _slope = _share(y, plan)
    if plan.has_gate:
      share *= tl.load(gates + offsets, mask, 0.0).to(tl.float32) + gate_bias
    tl.store(outs + offsets, (y * share).to(outs.dtype.element_ty), mask)


@triton.jit
def bias_and_gelu_backward(
  xs: Pointer,
  biases: Pointer,
  gates: Pointer,
  gate_biases: Pointer,
  d_outs: Pointer,
  d_xs: Pointer,
  d_bias_sums: Pointer,
  d_gates: Pointer,
  d_gate_bias_sums: Pointer,
  plan: tl.constexpr,
) -> None:
  bias, d_bias = _load_bias(biases, plan), tl.full((_STEP, _COLUMNS), 0, tl.float32)
  if plan.has_gate:
    gate_bias, d_gate_bias = _load_bias(gate_biases, plan), tl.zeros_like(d_bias)
  for step in range(plan.own_rows // _STEP):
    offsets, mask = _block(step, plan)
    y = tl.load(xs + offsets, mask, 0.0).to(tl.float32) + bias
    d_out = tl.load(d_outs + offsets, mask, 0.0).to(tl.float32)
    share, slope = _share(y, plan)
    if plan.has_gate:
      gate = tl.load(gates + offsets, mask, 0.0).to(tl.float32) + gate_bias
      d_gate = d_out * y * share
      tl.store(d_gates + offsets, d_gate.to(d_gates.dtype.element_ty), mask)
      d_gate_bias += d_gate
      d_out *= gate
    d_y = d_out * (share + y * slope)
    tl.store(d_xs + offsets, d_y.to(d_xs.dtype.element_ty), mask)
    d_bias += d_y
  _store_sum(d_bias_sums, d_bias, plan)
  if plan.has_gate:
    _store_sum(d_gate_bias_sums, d_gate_bias, plan)


def _plan(
  x: Array, tanh_form: bool, gate: Array | None, own_rows: int
) -> tuple[_Plan, tuple[int, int]]:
  rows, width = x.size // x.shape[-1], x.shape[-1]
  own_rows = tiles.rows_for(rows, own_rows)
  grid = triton.cdiv(rows, own_rows), triton.cdiv(width, _COLUMNS.value)
  return _Plan(rows, width, own_rows, tanh_form, gate is not None), grid


def _forward(tanh_form: bool, x: Array, bias: Array, gate: Gate | None) -> tuple[Array, list]:
  inputs = [x, bias, *(gate or (None, None))]
  plan, grid = _plan(x, tanh_form, inputs[2], _FORWARD_ROWS)
  return launch(bias_and_gelu_forward, plan, inputs, [x], grid=grid, warps=8)[0], inputs


def _backward(tanh_form: bool, inputs: list, d_out: Array) -> tuple[Array, Array, Gate | None]:
  x, _, gate, _ = inputs
  plan, grid = _plan(x, tanh_form, gate, _BACKWARD_ROWS)
  sums = jax.ShapeDtypeStruct((grid[0], plan.width), jnp.float32)
  outputs = [x, sums, gate, sums if plan.has_gate else None]
  d_x, d_bias_sums, d_gate, d_gate_bias_sums = launch(
    bias_and_gelu_backward, plan, [*inputs, d_out], outputs, grid=grid, warps=8
  )
  return d_x, d_bias_sums.sum(0), (d_gate, d_gate_bias_sums.sum(0)) if plan.has_gate else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bias_and_gelu(tanh_form: bool, x: Array, bias: Array, gate: Gate | None) -> Array:
  return _forward(tanh_form, x, bias, gate)[0]


_bias_and_gelu.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnames="tanh_form")
def bias_and_gelu(
  x: Float[Array, "B L F"], bias: Float[Array, "F"], tanh_form: bool, gate: Gate | None = None
) -> Float[Array, "B L F"]:
  """GELU(x + bias), times any gate."""
  features = "" if len(bias) % mesh.tensor_shards() else "F"
  axes = f"BL{features}", features
  on_device = functools.partial(_bias_and_gelu, tanh_form)
  return mesh.per_device(on_device, (*axes, gate and axes), axes[0])(x, bias, gate)
