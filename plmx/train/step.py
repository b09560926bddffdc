"""One optimizer step and one evaluation pass, as pure functions."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from plmx.errors import Error
from plmx.kernels import mesh
from plmx.tasks.base import Batch, Context, Output, Task, Tree
from plmx.train import sparse
from plmx.train.optimizers import Optimizer
from plmx.train.schedules import Rates, make_schedule

Scalars = dict[str, Float[Array, ""]]
_FIRST_SCALE = 2.0**15
_STEPS_TO_DOUBLE = 1000


def exact_products(dtype: str) -> contextlib.AbstractContextManager:
  """By default, a GPU multiplies float32 with 11 bits of each number, and a TPU with 8."""
  return jax.default_matmul_precision("highest") if dtype == "float32" else contextlib.nullcontext()


class LossScale(NamedTuple):
  """The loss scale, which stays 1 except in float16, and a count of skipped steps."""

  scale: Float[Array, ""]
  good_in_a_row: Int[Array, ""]
  skipped_in_a_row: Int[Array, ""]
  skipped: Int[Array, ""]

  @classmethod
  def start(cls, dtype: str) -> "LossScale":
    zero = jnp.zeros((), jnp.int32)
    return cls(jnp.float32(_FIRST_SCALE if dtype == "float16" else 1), zero, zero, zero)

  def after(self, finite: Bool[Array, ""], dtype: str) -> "LossScale":
    """Halves the scale on an overflow, and doubles it after 1,000 steps without one."""
    good, scale = jnp.where(finite, self.good_in_a_row + 1, 0), self.scale
    if dtype == "float16":
      grown = jnp.where(good % _STEPS_TO_DOUBLE == 0, scale * 2, scale)
      scale = jnp.where(finite, grown, jnp.maximum(scale / 2, 1))
    return LossScale(
      scale, good, jnp.where(finite, 0, self.skipped_in_a_row + 1), self.skipped + ~finite
    )


class State(NamedTuple):
  """Everything that a step changes. With the step's number it is all that a run resumes from."""

  params: Tree
  optimizer: Tree
  guard: LossScale  # Checkpoints know it by this name.
  carry: Tree


@dataclasses.dataclass(frozen=True)
class Microbatches:
  """Splits a global batch into micro-batches in which every device keeps its own rows."""

  count: int
  shards: int

  def split(self, tree: Tree) -> Tree:
    """[B, ...] to [count, B / count, ...]."""

    def one(x: Array) -> Array:
      rows = len(x) // (self.shards * self.count)
      parts = x.reshape(self.shards, self.count, rows, *x.shape[1:]).swapaxes(0, 1)
      return parts.reshape(self.count, self.shards * rows, *x.shape[1:])

    return jax.tree.map(one, tree)

  def join(self, tree: Tree) -> Tree:
    def one(x: Array) -> Array:
      parts = x.reshape(self.count, self.shards, x.shape[1] // self.shards, *x.shape[2:])
      return parts.swapaxes(0, 1).reshape(self.count * x.shape[1], *x.shape[2:])

    return jax.tree.map(one, tree)


def _num_rows(batch: Batch) -> int:
  return len(jax.tree.leaves(batch)[0])


def _forward(task: Task, params: Tree, batch: Batch, context: Context) -> Output:
  output = task.forward(params, jax.tree.map(mesh.shard_by_row, batch), context)
  for name, value in {**output.losses, **output.metrics}.items():
    if jnp.shape(value) != (_num_rows(batch),):
      raise Error(
        f"{type(task).__name__}.forward gave {name} the shape {jnp.shape(value)}. Return one sum "
        "for each row, and leave the averaging to the trainer."
      )
  return output


def _ratio(total: Float[Array, ""], weight: Float[Array, ""]) -> Float[Array, ""]:
  return total / jnp.where(weight > 0, weight, 1)


class _Shared(NamedTuple):
  """What all micro-batches of a step share."""

  params: Tree
  frozen: Tree
  shared: Tree
  weights: Scalars
  scale: Array | float


def gradients(
  task: Task,
  microbatches: Microbatches,
  params: Tree,
  batch: Batch,
  context: Context,
  scale: Array | float = 1.0,
) -> tuple[Tree, Scalars, Tree]:
  """The gradient of `scale` times the global batch's loss, the step's metrics, and the new carry.

  A coupled loss under accumulation uses gradient caching (arXiv 2101.06983): one round of passes
  collects every row's outputs, the loss is differentiated with respect to those, and a second round
  pulls that gradient back through the model. Memory stays that of one micro-batch.
  """
  weights = {name: jnp.sum(w, dtype=jnp.float32) for name, w in task.weights(batch).items()}
  step = _Shared(params, context.frozen, context.shared, weights, scale)

  def means(sums: Mapping[str, Array], weights: Scalars) -> Scalars:
    return {
      name: _ratio(
        jnp.sum(rows, dtype=jnp.float32), weights.get(name, jnp.float32(_num_rows(batch)))
      )
      for name, rows in sums.items()
    }

  def run(step: _Shared, rows: Batch, carry: Tree) -> Output:
    own = context._replace(frozen=step.frozen, shared=step.shared, carry=carry)
    return _forward(task, step.params, rows, own)

  def couple(outputs: Tree) -> tuple[Array, Scalars]:
    losses = dict(task.couple(outputs))
    return scale * sum(losses.values(), jnp.float32(0)), losses

  @functools.partial(jax.grad, has_aux=True)
  def differentiate(
    params: Tree, step: _Shared, rows: Batch, carry: Tree, cached: Tree
  ) -> tuple[Array, tuple]:
    output = run(step._replace(params=params), rows, carry)
    losses = means(output.losses, step.weights)
    total = step.scale * sum(losses.values(), jnp.float32(0))
    if microbatches.count == 1:
      coupled_total, coupled = couple(output.outputs)
      total, losses = total + coupled_total, losses | coupled
    elif cached is not None:
      pairs = zip(jax.tree.leaves(output.outputs), cached, strict=True)
      total += sum(jnp.vdot(x, gradient) for x, gradient in pairs if gradient is not None)
    return total, ((losses, means(output.metrics, step.weights)), output.carry)

  @mesh.summed_over_replicas
  def accumulate(step: _Shared, parts: tuple) -> tuple[tuple, Tree]:
    def one_pass(total: Tree, part: tuple) -> tuple[Tree, tuple]:
      grads, extras = differentiate(step.params, step, *part)
      return jax.tree.map(jnp.add, total, grads), extras

    zeros = jax.tree.map(jnp.zeros_like, step.params)
    grads, (scalars, carry) = jax.lax.scan(one_pass, zeros, parts)
    return (grads, *jax.tree.map(jnp.sum, scalars)), carry

  if microbatches.count == 1:
    grads, ((losses, metrics), carry) = differentiate(params, step, batch, context.carry, None)
  else:
    inputs, cached = microbatches.split((batch, context.carry)), None
    coupled: Scalars = {}
    if type(task).couple is not Task.couple:
      outputs = microbatches.join(jax.lax.map(lambda part: run(step, *part).outputs, inputs))
      d_outputs, coupled = jax.grad(couple, has_aux=True, allow_int=True)(outputs)
      cached = [None if d.dtype == jax.dtypes.float0 else d for d in jax.tree.leaves(d_outputs)]
    (grads, losses, metrics), carry = accumulate(step, (*inputs, microbatches.split(cached)))
    losses, carry = losses | coupled, microbatches.join(carry)
  return grads, {"loss": sum(losses.values()), **losses, **metrics}, carry


def optimizer_of(task: Task, rates: Rates, params: Tree) -> Optimizer:
  settings = task.config.optimizer
  return Optimizer(settings, make_schedule(settings.schedule, rates), params, task.layer_depth)


def train_step(
  task: Task,
  microbatches: Microbatches,
  state: State,
  frozen: Tree,
  batch: Batch,
  shared: Tree,
  rates: Rates,
) -> tuple[State, Scalars]:
  """A step whose gradient is not finite changes nothing but the loss scale."""
  rows, batch, shared = task.select(batch, shared)
  whole = state.params, state.optimizer
  params, moments = sparse.take(whole, rows)
  context, scale = Context(True, frozen, shared, state.carry), state.guard.scale
  dtype = task.config.model.dtype
  with exact_products(dtype):
    grads, metrics, carry = gradients(
      task, microbatches, params, batch, context, scale if dtype == "float16" else 1.0
    )
  if dtype == "float16":
    grads = jax.tree.map(lambda g: g / scale, grads)  # Before clipping.
    metrics["loss_scale"] = scale
  optimizer = optimizer_of(task, rates, params)
  has_loss = jnp.isfinite(metrics["loss"])
  with exact_products(dtype):  # Muon has products too.
    params, moments, norm = optimizer.step(params, moments, grads, has_loss)
  params, moments = sparse.put(whole, rows, (params, moments))
  finite = has_loss & jnp.isfinite(norm)
  carry = jax.tree.map(lambda new, old: jnp.where(finite, new, old), carry, state.carry)
  guard = state.guard.after(finite, dtype)
  counts = {"skipped_steps": guard.skipped, "skipped_in_a_row": guard.skipped_in_a_row}
  return State(params, moments, guard, carry), {**metrics, "grad_norm": norm, **counts}


def eval_step(task: Task, params: Tree, frozen: Tree, batch: Batch, shared: Tree) -> dict[str, Any]:
  """Each row's sums, weights and outputs."""
  with exact_products(task.config.model.dtype):
    output = _forward(task, params, batch, Context(False, frozen, shared, None))
  return {
    "losses": dict(output.losses),
    "metrics": dict(output.metrics),
    "weights": dict(task.weights(batch)),
    "outputs": output.outputs,
  }
