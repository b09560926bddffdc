"""`rowwise.add_and_norm` as one pass over GPU memory in each direction."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, UInt32

from plmx.kernels import mesh, triton
from plmx.kernels.dropout import keep_features
from plmx.kernels.triton import Blocked, Ref

_AT_ONCE = 2  # Rows that a program holds in registers.
_FORWARD_ROWS = 4
_BACKWARD_ROWS = 32  # More, since each of its programs writes three partial sums.

Parts = list[Float[Array, "R W"]]  # Some rows, cut into the `Plan`'s columns.


@dataclasses.dataclass(frozen=True)
class Plan:
  width: int
  rate: float
  epsilon: float
  interpret: bool

  @property
  def columns(self) -> list[Any]:
    """Triton's arrays are powers of two, so a width of 768 is held as three of 256."""
    size = self.width & -self.width
    return [pl.ds(start, size) for start in range(0, self.width, size)]

  def load(self, matrix: Ref, rows: Any) -> Parts:
    return [matrix[rows, part].astype(jnp.float32) for part in self.columns]

  def mean(self, parts: Parts) -> Float[Array, "R 1"]:
    return functools.reduce(jnp.add, parts).sum(-1)[:, None] * (1 / self.width)

  def dropout(self, keys: Ref, rows: Any) -> Callable[[Parts], Parts]:
    if not self.rate:
      return list
    masks = [
      keep_features(keys[rows], lax.iota(jnp.uint32, part.size) + np.uint32(part.start), self.rate)
      for part in self.columns
    ]
    return lambda parts: [
      jnp.where(keep, x * (1 / (1 - self.rate)), np.float32(0))
      for keep, x in zip(masks, parts, strict=True)
    ]

  def normalised(
    self, x: Ref, update: Ref, bias: Ref, rows: Any, drop: Callable[[Parts], Parts]
  ) -> tuple[Parts, Float[Array, "R 1"]]:
    """The residual sum at zero mean and unit variance, and one over its deviation."""
    biased = [update[rows, part].astype(jnp.float32) + bias[part][None] for part in self.columns]
    sums = [a + b for a, b in zip(self.load(x, rows), drop(biased), strict=True)]
    mean = self.mean(sums)
    centred = [part - mean for part in sums]
    inverse = lax.rsqrt(self.mean([part * part for part in centred]) + self.epsilon)
    return [part * inverse for part in centred], inverse


def _over_rows(count: int, visit: Callable[[Any, Any], Any], state: Any = None) -> Any:
  return lax.fori_loop(
    0, count // _AT_ONCE, lambda n, state: visit(pl.ds(n * _AT_ONCE, _AT_ONCE), state), state
  )


def forward(
  plan: Plan, x: Ref, update: Ref, bias: Ref, scale: Ref, offset: Ref, keys: Ref, out: Ref
) -> None:
  def visit(rows: Any, _: None) -> None:
    units, _inverse = plan.normalised(x, update, bias, rows, plan.dropout(keys, rows))
    for part, unit in zip(plan.columns, units, strict=True):
      out[rows, part] = (unit * scale[part][None] + offset[part][None]).astype(out.dtype)

  _over_rows(len(out), visit)


def backward(
  plan: Plan,
  x: Ref,
  update: Ref,
  bias: Ref,
  scale: Ref,
  keys: Ref,
  d_out: Ref,
  d_x: Ref,
  d_update: Ref,
  d_vectors: Sequence[Ref],
) -> None:
  """`d_vectors` get this program's share of the gradients of bias, scale and offset."""

  def visit(rows: Any, totals: list[Parts]) -> list[Parts]:
    drop, d_outs = plan.dropout(keys, rows), plan.load(d_out, rows)
    units, inverse = plan.normalised(x, update, bias, rows, drop)
    d_units = [d * scale[part][None] for part, d in zip(plan.columns, d_outs, strict=True)]
    mean, overlap = plan.mean(d_units), plan.mean(jax.tree.map(jnp.multiply, d_units, units))
    d_sums = [(d - mean - unit * overlap) * inverse for d, unit in zip(d_units, units, strict=True)]
    d_updates = drop(d_sums)
    for part, d_sum, d_part in zip(plan.columns, d_sums, d_updates, strict=True):
      d_x[rows, part], d_update[rows, part] = d_sum.astype(d_x.dtype), d_part.astype(d_update.dtype)
    shares = [d_updates, jax.tree.map(jnp.multiply, d_outs, units), d_outs]
    return jax.tree.map(jnp.add, totals, shares)

  zeros = [jnp.zeros((_AT_ONCE, part.size), jnp.float32) for part in plan.columns]
  for ref, total in zip(d_vectors, _over_rows(len(d_x), visit, [zeros] * 3), strict=True):
    for part, values in zip(plan.columns, total, strict=True):
      ref[part] = values.sum(0)


def _by_row(array: Any, rows: int | None) -> Blocked | None:
  if array is None:
    return None
  rest = array.shape[1:]
  return Blocked(array, pl.BlockSpec((rows, *rest), lambda n: (n, *[0] * len(rest))))


def _whole(vector: Float[Array, "D"]) -> Blocked:
  return Blocked(vector, pl.BlockSpec(vector.shape, lambda _: (0,)))


def _launch(body: Callable, plan: Plan, programs: int, inputs: list, outputs: list) -> Any:
  return triton.launch(
    functools.partial(body, plan),
    inputs,
    outputs,
    name=f"add_and_norm_{body.__name__}",
    grid=(programs,),
    num_warps=4,
    num_stages=2,
    interpret=plan.interpret,
  )


def _forward(
  plan: Plan, x: Array, update: Array, bias: Array, scale: Array, offset: Array, keys: Any
) -> tuple[Array, tuple]:
  own = functools.partial(_by_row, rows=_FORWARD_ROWS)
  inputs = [own(x), own(update), _whole(bias), _whole(scale), _whole(offset), own(keys)]
  (out,) = _launch(forward, plan, len(x) // _FORWARD_ROWS, inputs, [own(triton.like(x))])
  return out, (x, update, bias, scale, keys)


def _backward(plan: Plan, saved: tuple, d_out: Array) -> tuple:
  x, update, bias, scale, keys = saved
  own, programs = functools.partial(_by_row, rows=_BACKWARD_ROWS), len(x) // _BACKWARD_ROWS
  share = _by_row(jax.ShapeDtypeStruct((programs, plan.width), jnp.float32), None)
  d_x, d_update, shares = _launch(
    backward,
    plan,
    programs,
    [own(x), own(update), _whole(bias), _whole(scale), own(keys), own(d_out)],
    [own(triton.like(x)), own(triton.like(update)), [share] * 3],
  )
  return d_x, d_update, *(part.sum(0) for part in shares), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_rows(plan: Plan, *operands: Any) -> Array:
  return _forward(plan, *operands)[0]


_on_rows.defvjp(_forward, _backward)


def _on_shard(plan: Plan, x: Array, update: Array, keys: Any, vectors: Sequence[Array]) -> Array:
  count = math.prod(x.shape[:2])

  def flat(array: Array) -> Array:
    array = array.reshape(count, *array.shape[2:])
    return jnp.pad(array, [(0, -count % _BACKWARD_ROWS)] + [(0, 0)] * (array.ndim - 1))

  out = _on_rows(plan, flat(x), flat(update), *vectors, flat(keys) if plan.rate else None)
  return out[:count].reshape(x.shape)


@functools.partial(jax.jit, static_argnames=("rate", "epsilon", "interpret"))
def fused_add_and_norm(
  x: Float[Array, "B L D"],
  update: Float[Array, "B L D"],
  bias: Float[Array, "D"],
  scale: Float[Array, "D"],
  offset: Float[Array, "D"],
  keys: UInt32[Array, "B L"] | None,
  rate: float,
  epsilon: float,
  *,
  interpret: bool | None = None,
) -> Float[Array, "B L D"]:
  """LayerNorm(x + dropout(update + bias)). Without a GPU it runs in Pallas's interpreter."""
  if interpret is None:
    interpret = mesh.platform() != "gpu"
  plan = Plan(x.shape[-1], 0.0 if keys is None else rate, epsilon, interpret)
  run: Callable = functools.partial(_on_shard, plan)
  if mesh.is_sharded():  # The compiler cannot partition a Pallas kernel by itself.
    rows = PartitionSpec(mesh.ROWS)
    specs = (rows, rows, rows, PartitionSpec())
    run = jax.shard_map(run, in_specs=specs, out_specs=rows, check_vma=False)
  return run(x, update, keys, (bias, scale, offset))
