"""The norms of `rowwise.py`, each as one pass over GPU memory in each direction."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, DTypeLike, Float, UInt32

from plmx.kernels import dropout, mesh
from plmx.kernels.triton import tiles
from plmx.kernels.triton.launch import launch
from plmx.kernels.triton.tiles import Index, Pointer, Tile

_FORWARD_ROWS = 8
_BACKWARD_ROWS = 128  # More, since each of its programs writes three partial sums.


@dataclasses.dataclass(frozen=True)
class _Plan:
  rows: int
  width: int
  rate: float
  epsilon: float
  dtype: DTypeLike  # Of the result.
  has_update: bool
  returns_input: bool  # Beside the norm, for a residual sum.
  own_rows: int = _FORWARD_ROWS

  @property
  def lanes(self) -> int:
    return triton.next_power_of_2(self.width)

  @property
  def step(self) -> int:
    """The rows that a program holds at once."""
    return min(max(2048 // self.lanes, 1), self.own_rows)

  @property
  def warps(self) -> int:
    return min(max(self.lanes // 256, 8), 16)

  @property
  def threshold(self) -> int:
    return int(dropout.threshold(self.rate))


@triton.jit
def _load_vector(vector: Pointer, plan: tl.constexpr) -> Tile:
  lanes, is_lane = tiles.span(0, plan.lanes, plan.width)
  return tl.load(vector + lanes, is_lane, 0.0)[None, :]


@triton.jit
def _rows(step: Index, seeds: Pointer, plan: tl.constexpr) -> tuple[Tile, Tile, Tile]:
  """The offsets of some rows, which of them exist, and the factors of their dropout."""
  rows = tl.program_id(0) * plan.own_rows + step * plan.step + tl.arange(0, plan.step)
  lanes, is_lane = tiles.span(0, plan.lanes, plan.width)
  factors = 1.0
  if plan.rate > 0:
    keep = tiles.keep_features(tl.load(seeds + rows, rows < plan.rows, 0), lanes, plan.threshold)
    factors = tl.where(keep, 1 / (1 - plan.rate), 0.0)
  offsets = rows[:, None].to(tl.int64) * plan.width + lanes[None, :]
  return offsets, (rows < plan.rows)[:, None] & is_lane[None, :], factors


@triton.jit
def _mean(x: Tile, plan: tl.constexpr) -> Tile:
  return tl.sum(x, 1, keep_dims=True) * (1 / plan.width)


@triton.jit
def _normalised(
  xs: Pointer, updates: Pointer, bias: Tile, rows: tl.tuple, plan: tl.constexpr
) -> tuple[Tile, Tile]:
  """The residual sum at zero mean and unit variance, and one over its deviation."""
  offsets, mask, factors = rows
  total = tl.load(xs + offsets, mask, 0.0).to(tl.float32)
  if plan.has_update:
    total += (tl.load(updates + offsets, mask, 0.0).to(tl.float32) + bias) * factors
  centred = tl.where(mask, total - _mean(total, plan), 0.0)
  inverse = tl.rsqrt(_mean(centred * centred, plan) + plan.epsilon)
  return centred * inverse, inverse


@triton.jit
def add_and_norm_forward(
  xs: Pointer,
  updates: Pointer,
  biases: Pointer,
  scales: Pointer,
  shifts: Pointer,
  seeds: Pointer,
  outs: Pointer,
  plan: tl.constexpr,
) -> None:
  bias, scale = _load_vector(biases, plan), _load_vector(scales, plan)
  shift = _load_vector(shifts, plan)
  for step in range(plan.own_rows // plan.step):
    offsets, mask, factors = _rows(step, seeds, plan)
    unit, _inverse = _normalised(xs, updates, bias, (offsets, mask, factors), plan)
    tl.store(outs + offsets, (unit * scale + shift).to(outs.dtype.element_ty), mask)


@triton.jit
def add_and_norm_backward(
  xs: Pointer,
  updates: Pointer,
  biases: Pointer,
  scales: Pointer,
  seeds: Pointer,
  d_outs: Pointer,
  d_residuals: Pointer,
  d_xs: Pointer,
  d_updates: Pointer,
  d_vectors: Pointer,
  plan: tl.constexpr,
) -> None:
  """`d_vectors` gets this program's share of the gradients of the bias, scale and offset."""
  bias, scale = _load_vector(biases, plan), _load_vector(scales, plan)
  d_bias = tl.full((plan.step, plan.lanes), 0, tl.float32)
  d_scale, d_shift = tl.zeros_like(d_bias), tl.zeros_like(d_bias)
  # Few programs share a core, so each loads ahead.
  for step in tl.range(plan.own_rows // plan.step, num_stages=3):
    offsets, mask, factors = _rows(step, seeds, plan)
    d_out = tl.load(d_outs + offsets, mask, 0.0).to(tl.float32)
    unit, inverse = _normalised(xs, updates, bias, (offsets, mask, factors), plan)
    d_unit = d_out * scale
    d_total = (d_unit - _mean(d_unit, plan) - unit * _mean(d_unit * unit, plan)) * inverse
    d_x = d_total
    if plan.returns_input:
      d_x += tl.load(d_residuals + offsets, mask, 0.0).to(tl.float32)
    tl.store(d_xs + offsets, d_x.to(d_xs.dtype.element_ty), mask)
    if plan.has_update:
      tl.store(d_updates + offsets, (d_total * factors).to(d_updates.dtype.element_ty), mask)
      d_bias += d_total * factors
    d_scale += d_out * unit
    d_shift += d_out
  lanes, is_lane = tiles.span(0, plan.lanes, plan.width)
  shares = d_vectors + tl.program_id(0) * 3 * plan.width + lanes
  tl.store(shares, tl.sum(d_bias, 0), is_lane)
  tl.store(shares + plan.width, tl.sum(d_scale, 0), is_lane)
  tl.store(shares + 2 * plan.width, tl.sum(d_shift, 0), is_lane)


def _forward(
  plan: _Plan, x: Array, update: Array | None, vectors: tuple[Array, ...], seeds: Array | None
) -> tuple[Any, tuple]:
  grid = (triton.cdiv(plan.rows, plan.own_rows),)
  inputs = [x, update, *vectors, seeds]
  (out,) = launch(
    add_and_norm_forward,
    plan,
    inputs,
    [jax.ShapeDtypeStruct(x.shape, plan.dtype)],
    grid=grid,
    warps=plan.warps,
  )
  return (out, x) if plan.returns_input else out, (x, update, *vectors[:2], seeds)


def _backward(plan: _Plan, saved: tuple, d_results: Any) -> tuple:
  d_out, d_residual = d_results if plan.returns_input else (d_results, None)
  plan = dataclasses.replace(plan, own_rows=tiles.rows_for(plan.rows, _BACKWARD_ROWS))
  programs = triton.cdiv(plan.rows, plan.own_rows)
  d_x, d_update, shares = launch(
    add_and_norm_backward,
    plan,
    [*saved, d_out, d_residual],
    [*saved[:2], jax.ShapeDtypeStruct((programs, 3, plan.width), jnp.float32)],
    grid=(programs,),
    warps=plan.warps,
  )
  return d_x, d_update if plan.has_update else None, tuple(shares.sum(0)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _add_and_norm(
  plan: _Plan, x: Array, update: Array | None, vectors: tuple[Array, ...], seeds: Array | None
) -> Any:
  return _forward(plan, x, update, vectors, seeds)[0]


_add_and_norm.defvjp(_forward, _backward)


def _per_device(
  rate: float, epsilon: float, dtype: DTypeLike, returns_input: bool = False
) -> Callable:
  def on_device(x: Array, update: Array | None, vectors: tuple, seeds: Array | None) -> Any:
    rows, width = x.size // x.shape[-1], x.shape[-1]
    plan = _Plan(rows, width, rate, epsilon, dtype, update is not None, returns_input)
    return _add_and_norm(plan, x, update, vectors, seeds)

  return mesh.per_device(on_device, ("B", "B", "", "B"), "B")


@functools.partial(jax.jit, static_argnames=("epsilon", "dtype"))
def layer_norm(
  x: Float[Array, "B L D"],
  scale: Float[Array, "D"],
  offset: Float[Array, "D"],
  epsilon: float,
  dtype: DTypeLike,
) -> Float[Array, "B L D"]:
  return _per_device(0.0, epsilon, dtype)(x, None, (jnp.zeros_like(scale), scale, offset), None)


@functools.partial(jax.jit, static_argnames="epsilon")
def pre_norm(
  x: Float[Array, "B L D"], scale: Float[Array, "D"], offset: Float[Array, "D"], epsilon: float
) -> tuple[Float[Array, "B L D"], Float[Array, "B L D"]]:
  run = _per_device(0.0, epsilon, x.dtype, returns_input=True)
  return run(x, None, (jnp.zeros_like(scale), scale, offset), None)


@functools.partial(jax.jit, static_argnames=("rate", "epsilon"))
def add_and_norm(
  x: Float[Array, "B L D"],
  update: Float[Array, "B L D"],
  bias: Float[Array, "D"],
  scale: Float[Array, "D"],
  offset: Float[Array, "D"],
  seeds: UInt32[Array, "B L"] | None,
  rate: float,
  epsilon: float,
) -> Float[Array, "B L D"]:
  """LayerNorm(x + dropout(update + bias))."""
  run = _per_device(0.0 if seeds is None else rate, epsilon, x.dtype)
  return run(x, update, (bias, scale, offset), seeds)
