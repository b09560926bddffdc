"""A task on a mesh: its state, its compiled step and its evaluation."""

import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from plmx import log, plugins
from plmx.config.keys.trainer import DEFAULT_RATE, DEFAULT_STEPS
from plmx.config.validation import validate
from plmx.data.embeddings.benchmark import Plot
from plmx.errors import Error
from plmx.tasks.base import Batch, Context, Parameters, Task, Tree
from plmx.train import hardware, microbatch, optimizers, precision, pretrained, sharding
from plmx.train.step import Passes, Scalars, State, eval_step, train_step

_PROBE_ROWS = 1024  # So many that the weights vanish beside the activations.


class Inputs(NamedTuple):
  """One step's data, on the devices."""

  batch: Batch
  shared: Tree
  tokens: int  # Without padding.


def _settle_steps(task: Task) -> None:
  """Turns `epochs` into steps. The last batch of an epoch may be partly empty, and counts."""
  config = task.config
  steps = interval = DEFAULT_STEPS
  if config.epochs is not None and task.train_rows:
    interval = math.ceil(task.train_rows / config.batch_size)
    steps = math.ceil(round(config.epochs * interval, 6))
  elif config.epochs is not None and config.steps is None:
    raise Error(f"epochs is set, but {type(task).__name__} has no train_rows. Set steps instead.")
  config.steps = config.steps or steps
  config.eval_every = interval if config.eval_every is None else config.eval_every


def make_task(config: Any, resumed: Path | None = None) -> tuple[Task, Mesh]:
  """Checks the config and loads its data, compiling nothing. The task gets a copy of `config`.

  The folder of a `resumed` run stands in for `init_from`, which may be gone by now.
  """
  validate(config)
  config = config.copy_and_resolve_references()
  mesh = sharding.make_mesh(config.mesh)
  build = plugins.load("task.kind", config.task.kind, "plmx.tasks", "TASK")
  if resumed and (source := config.get("init_from")):
    config.init_from = type(source)(resumed)  # The copy holds each key to its value's type.
    task = build(config)
    config.init_from = source
  else:
    task = build(config)
  sharding.check_batch(config.batch_size, config.microbatch_size, mesh)
  _settle_steps(task)
  if config.optimizer.learning_rate is None:
    config.optimizer.learning_rate = DEFAULT_RATE
  return task, mesh


def _placed(shapes: Tree, shardings: Tree) -> Tree:
  return jax.tree.map(
    lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings
  )


def _shardings(placed: Tree) -> Tree:
  return jax.tree.map(lambda x: x.sharding, placed)


class Trainer:
  """Making one settles every `auto` in the task's config and compiles the step."""

  def __init__(self, task: Task, mesh: Mesh, resumes: bool = False) -> None:
    self.task, self.mesh, self.config = task, mesh, task.config
    config, self._device = task.config, mesh.local_devices[0]
    hardware.enable_compilation_cache()
    if config.model.dtype == "auto":
      config.model.dtype = precision.automatic_dtype(self._device)
    task.choose_kernels()
    self.schedule = optimizers.make_schedule(config.optimizer, config.steps)
    self._optimizer = optimizers.make_optimizer(config.optimizer, self.schedule, task.layer_depth)
    self._rows = sharding.local_rows(config.batch_size, mesh)
    self.state_shapes, self.frozen_shapes = self._shapes()
    shapes = Parameters(self.state_shapes.params, self.frozen_shapes)
    self._given = {} if resumes else pretrained.by_path(task.pretrained(shapes))
    self.compile_seconds = 0.0
    self.plots: Sequence[Plot] = ()  # Of the latest evaluation.
    self._compiled: dict[Any, jax.stages.Compiled] = {}
    self._fit_in_memory(self.inputs(task.largest_step))
    self._eval_step = self._jit(functools.partial(eval_step, task), sharding.replicated(mesh))

  @property
  def num_parameters(self) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(self.state_shapes.params))

  @property
  def passes(self) -> Passes:
    shards = sharding.row_shards(self.mesh)
    return Passes(self.config.batch_size // (shards * self.config.microbatch_size), shards)

  def _jit(self, function: Any, out_shardings: Any, **options: Any) -> Any:
    flags = {}
    if self._device.platform == "gpu":
      # cuBLAS is as fast as XLA's own products here, compiles sooner and needs less memory.
      flags = {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_deterministic_ops": self.config.deterministic,
      }
    return jax.jit(function, out_shardings=out_shardings, compiler_options=flags, **options)

  def _new_state(self, key: jax.Array, given: pretrained.ByPath) -> tuple[State, Tree]:
    params, frozen = pretrained.overlay(Parameters(*self.task.init(key)), given)
    guard = precision.Guard.start(self.config.model.dtype)
    return State(params, self._optimizer.init(params), guard, self.task.init_carry()), frozen

  def _shapes(self) -> tuple[State, Tree]:
    state, frozen = shapes = jax.eval_shape(self._new_state, jax.random.key(0), {})
    by_weight = functools.partial(sharding.weight_shardings, mesh=self.mesh)
    carry = jax.tree.map(lambda _: sharding.by_row(self.mesh), state.carry)
    return _placed(shapes, (by_weight(state)._replace(carry=carry), by_weight(frozen)))

  def init(self) -> tuple[State, Tree]:
    """A new run's state and frozen parameters, made shard by shard."""
    shardings = _shardings((self.state_shapes, self.frozen_shapes))
    given = pretrained.put(self._given, Parameters(self.state_shapes.params, self.frozen_shapes))
    new_state = jax.jit(self._new_state, out_shardings=shardings)
    return new_state(jax.random.key(self.config.seed), given)

  @property
  def starts_pretrained(self) -> bool:
    return bool(self._given)

  def _put_shared(self, shared: Tree) -> Tree:
    return jax.device_put(shared, sharding.replicated(self.mesh))

  def inputs(self, step: int) -> Inputs:
    rows = self.task.batch(step, self._rows)
    local_tokens = int(np.count_nonzero(rows.get("segment_ids", 0)))
    tokens = local_tokens * self.config.batch_size // len(self._rows)
    shared = self._put_shared(self.task.shared(step))
    return Inputs(sharding.put_rows(rows, self.mesh), shared, tokens)

  def compiled_step(self, inputs: Inputs) -> jax.stages.Compiled:
    """The step for inputs of these shapes, compiled when they are first met."""
    shapes = tuple(x.shape for x in jax.tree.leaves((inputs.batch, inputs.shared)))
    key = shapes, self.passes, self.config.model.remat
    if key not in self._compiled:
      start = time.perf_counter()
      step = self._jit(
        functools.partial(train_step, self.task, self._optimizer, self.passes),
        (_shardings(self.state_shapes), sharding.replicated(self.mesh)),
        donate_argnums=0,
      )
      with jax.set_mesh(self.mesh):
        lowered = step.lower(self.state_shapes, self.frozen_shapes, inputs.batch, inputs.shared)
        self._compiled[key] = lowered.compile()
      self.compile_seconds += time.perf_counter() - start
    return self._compiled[key]

  def step(self, state: State, frozen: Tree, inputs: Inputs) -> tuple[State, Scalars]:
    """Consumes `state`, whose buffers are reused."""
    return self.compiled_step(inputs)(state, frozen, inputs.batch, inputs.shared)

  def _activation_bytes(self, inputs: Inputs) -> float:
    """What one row's forward pass keeps for the backward pass."""

    def saved(params: Tree, frozen: Tree, shared: Tree, batch: Batch, carry: Tree) -> Any:
      def forward(params: Tree) -> tuple:
        output = self.task.forward(params, batch, Context(True, frozen, shared, carry))
        return dict(output.losses), output.outputs

      return jax.vjp(forward, params)[1]

    rows = jax.tree.map(
      lambda x: jax.ShapeDtypeStruct((_PROBE_ROWS, *x.shape[1:]), x.dtype),
      (inputs.batch, self.state_shapes.carry),
    )
    kept = jax.eval_shape(saved, self.state_shapes.params, self.frozen_shapes, inputs.shared, *rows)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept)) / _PROBE_ROWS

  def _fit_in_memory(self, inputs: Inputs) -> None:
    """Settles `microbatch_size` and `model.remat`. Recomputing is slower, so it comes last."""
    config, limit = self.config, hardware.memory_limit(self._device)
    rows = config.batch_size // sharding.row_shards(self.mesh)
    choices = ("none", "layers") if config.model.remat == "auto" else (config.model.remat,)

    def measure(size: int) -> int:
      config.microbatch_size = size
      log.info(f"Compiling the step for {size} row(s) per device and pass.")
      return microbatch.bytes_needed(self.compiled_step(inputs))

    climbs = self._device.platform != "cpu"  # There, more rows at once are no faster.
    wanted = min(config.microbatch_size, rows)
    # Beside the state there is a gradient, and under accumulation the sum of the gradients.
    fixed = microbatch.bytes_on_one_device(
      (self.state_shapes, self.frozen_shapes, [self.state_shapes.params] * 2)
    )
    for config.model.remat in choices:
      if wanted:
        if measure(wanted) <= limit:
          return
      elif size := microbatch.largest_that_fits(
        rows, limit, fixed, self._activation_bytes(inputs), measure, climbs
      ):
        config.microbatch_size = size
        return
    needed = microbatch.bytes_needed(self.compiled_step(inputs))
    way_out = (
      "Lower microbatch_size" if wanted > 1 else "Raise mesh.fsdp, or use a smaller model or length"
    )
    raise Error(
      f"A step with {config.microbatch_size} row(s) per pass needs {needed / 2**30:.1f} GiB on "
      f"each device, but there is room for {limit / 2**30:.1f} GiB. {way_out}."
    )

  def evaluate(self, params: Tree, frozen: Tree) -> dict[str, float]:
    """The task's metrics, with every evaluation row counted exactly once."""
    return self._score(self.task, params, frozen, "eval")

  def test(self, params: Tree, frozen: Tree) -> dict[str, float]:
    """The same on the task's test rows, if it has any."""
    task = self.task.for_test()
    return self._score(task, params, frozen, "test") if task else {}

  def _score(self, task: Task, params: Tree, frozen: Tree, prefix: str) -> dict[str, float]:
    if not (total := task.eval_rows):
      return {}
    size = self.config.microbatch_size * sharding.row_shards(self.mesh)
    local, parts = sharding.local_rows(size, self.mesh), []
    shared = self._put_shared(task.eval_shared())
    for start in range(0, total, size):
      # The last batch is filled with copies of the last row, which are cut off again below.
      # Every host builds all of it, so that they agree on its shape.
      whole = task.eval_batch(np.minimum(np.arange(start, start + size), total - 1))
      batch = sharding.put_rows(jax.tree.map(lambda x: np.asarray(x)[local], whole), self.mesh)
      with jax.set_mesh(self.mesh):
        parts.append(jax.device_get(self._eval_step(params, frozen, batch, shared)))
    rows = jax.tree.map(lambda *pieces: np.concatenate(pieces)[:total], *parts)

    def mean(name: str, sums: np.ndarray) -> float:
      weight = np.sum(rows["weights"].get(name, total), dtype=np.float64)
      return float(sums.sum(dtype=np.float64) / weight) if weight else float("nan")

    losses, metrics = (
      {n: mean(n, x) for n, x in rows[kind].items()} for kind in ("losses", "metrics")
    )
    scores = {**({"loss": sum(losses.values())} if losses else {}), **losses, **metrics}
    scores |= {name: np.asarray(x).item() for name, x in task.score(rows["outputs"]).items()}
    self.plots = task.plots(rows["outputs"])
    return {f"{prefix}/{name}": value for name, value in scores.items()}

  def learning_rate(self, updates: int) -> float:
    return float(self.schedule(jnp.asarray(updates)))
