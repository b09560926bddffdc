"""From a config to a task, and from a task to its state, batches, steps and scores on devices."""

import collections
import copy
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from plmx import storage
from plmx.charts import Plot
from plmx.checkpoints import layout
from plmx.config.defaults import Config
from plmx.config.flat import flatten
from plmx.config.keys.trainer import DEFAULT_RATE, DEFAULT_STEPS
from plmx.config.validation import validate
from plmx.data import in_memory, packing
from plmx.errors import Error
from plmx.kernels import ahead
from plmx.tasks import kinds
from plmx.tasks.base import Batch, Parameters, Task, Tree, configured
from plmx.train import execution, hardware, init_params, schedules, sharding
from plmx.train.execution import Execution
from plmx.train.faults import Activity, Watchdog
from plmx.train.step import (
  LossScale,
  Microbatches,
  Scalars,
  State,
  eval_step,
  optimizer_of,
  train_step,
)

_PREFETCHED = 2


def local_copies(value: Any) -> Any:
  """Of the places in a bucket that a setting names."""
  if isinstance(value, list | tuple):
    return type(value)(map(local_copies, value))
  if not isinstance(value, str):
    return value
  return storage.URL.sub(lambda url: str(storage.fetch(url[0], layout.model_files)), value)


def with_data_stored(config: Config) -> Config:
  """With a file in place of any data in memory, which is not copied."""
  held = {
    k: v for k, v in flatten(config).items() if k in in_memory.KEYS and in_memory.is_in_memory(v)
  }
  if not held:
    return config
  config = config.copy_and_resolve_references()
  with config.ignore_type():
    config.update_from_flattened_dict({k: in_memory.stored(k, v) for k, v in held.items()})
  return config


def resolve_steps(task: Task) -> Task:
  """Turns `epochs` into steps. The last batch of an epoch may be partly empty, and counts."""
  config = task.config
  steps = interval = DEFAULT_STEPS
  if config.epochs is not None and task.train_rows:
    interval = math.ceil(task.train_rows / config.batch_size)
    steps = math.ceil(round(config.epochs * interval, 6))
  elif config.epochs is not None and config.steps is None:
    raise Error(f"epochs is set, but {type(task).__name__} has no train_rows. Set steps instead.")
  eval_every = interval if config.eval_every is None else config.eval_every
  return configured(task, {"steps": config.steps or steps, "eval_every": eval_every})


def make_task(
  config: Config,
  stand_ins: Mapping[str, Any] | None = None,
  devices: Sequence[jax.Device] | None = None,
) -> tuple[Task, Mesh]:
  """Checks `config` and loads its data, compiling nothing. The task's config is a frozen copy.

  The task is built with `stand_ins` in place of some settings, but its config keeps their values.
  """
  validate(config := with_data_stored(config))
  mesh = sharding.make_mesh(config.mesh, devices or jax.devices())
  given, stand_ins = flatten(config), dict(stand_ins or {})
  for key, value in (given | stand_ins).items():
    if key.startswith("data.") and storage.SCHEME in str(value):
      stand_ins[key] = local_copies(value)
  draft = config.copy_and_resolve_references()
  draft.mesh.update({axis: mesh.shape[axis] for axis in config.mesh})
  with draft.ignore_type():  # The copy holds each key to its value's type, which may be Path.
    draft.update_from_flattened_dict(stand_ins)
    task = kinds.build(draft)
  resolved = {key: given[key] for key in stand_ins}
  if draft.optimizer.learning_rate is None:
    resolved["optimizer.learning_rate"] = DEFAULT_RATE
  sharding.check(draft, mesh)
  return resolve_steps(configured(task, resolved)), mesh


class StepInputs(NamedTuple):
  """One step's data on the devices, or its shapes."""

  batch: Batch
  shared: Tree
  tokens: int  # Without padding.
  packed_share: float = 1.0  # Of the rows, that are left after packing.

  @property
  def rows(self) -> int:
    return jax.tree.leaves(self.batch)[0].shape[0]


class Evaluation(NamedTuple):
  scores: dict[str, float]
  plots: Sequence[Plot] = ()
  outputs: Tree = None


def _placed(shapes: Tree, shardings: Tree) -> Tree:
  return jax.tree.map(
    lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings
  )


def _shardings_of(placed: Tree) -> Tree:
  return jax.tree.map(lambda x: x.sharding, placed)


class Trainer:
  """A task on a mesh, under one `Execution`. `memory.fit` finds one that fits the devices.

  It compiles a step when that is first needed, and from shapes alone, so the devices may be absent.
  """

  def __init__(self, task: Task, mesh: Mesh) -> None:
    hardware.enable_compilation_cache()
    self.mesh, self.given_config = mesh, task.config
    self.execution = execution.choose(task, mesh)
    self.task = configured(task, self.execution.settings())
    self.compile_seconds = 0.0
    self._rates = schedules.Rates.of(task.config.optimizer, task.config.steps)
    self._initializer = init_params.Initializer(self.task.init)
    self._compiled: dict[tuple, jax.stages.Compiled] = {}
    self.state_shapes, self.frozen_shapes = self._shapes()

  def under(self, other: Execution) -> "Trainer":
    """With another micro-batch or recomputation, neither of which changes the state's shapes."""
    trainer = copy.copy(self)
    trainer.execution, trainer.task = other, configured(self.task, other.settings())
    return trainer

  @property
  def config(self) -> Config:
    """`given_config`, with the execution's values."""
    return self.task.config

  @property
  def num_parameters(self) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(self.state_shapes.params))

  def microbatches(self, rows: int | None = None) -> Microbatches:
    """Of a step with so many `rows`, or else of a full one."""
    shards, most = sharding.row_shards(self.mesh), self.execution.microbatch_size
    own = (rows or self.config.batch_size) // shards
    size = next(size for size in range(most, 0, -1) if own % size == 0)
    return Microbatches(own // size, shards)

  @property
  def peak_step_seconds(self) -> float | None:
    """How long a step would take at the devices' peak rate."""
    if not self.task.flops_per_row:
      return None
    peak = hardware.peak_flops(self.mesh, self.execution.dtype)
    return self.task.flops_per_row * self.config.batch_size / peak

  def learning_rate(self, updates: int) -> float:
    return float(schedules.make_schedule(self.config.optimizer.schedule, self._rates)(updates))

  def _jit(self, function: Callable, out_shardings: Tree, **options: Any) -> jax.stages.Wrapped:
    flags = {}
    if self.mesh.devices.flat[0].platform == "gpu":
      # cuBLAS is as fast as XLA's own products here, compiles sooner and needs less memory.
      flags = {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_deterministic_ops": self.config.deterministic,
      }
    return jax.jit(function, out_shardings=out_shardings, compiler_options=flags, **options)

  # The state.

  def _new_state(self, key: PRNGKeyArray, given: init_params.ByPath) -> tuple[State, Tree]:
    params, frozen = self._initializer.parameters(key, given)
    moments = optimizer_of(self.task, self._rates, params).init(params)
    loss_scale = LossScale.start(self.execution.dtype)
    return State(params, moments, loss_scale, self.task.init_carry()), frozen

  def _shapes(self) -> tuple[State, Tree]:
    state, frozen = shapes = jax.eval_shape(self._new_state, jax.random.key(0), {})
    by_weight = functools.partial(
      sharding.weight_shardings, mesh=self.mesh, tensor_axis=self.task.tensor_axis
    )
    carry = jax.tree.map(lambda _: sharding.by_row(self.mesh), state.carry)
    return _placed(shapes, (by_weight(state)._replace(carry=carry), by_weight(frozen)))

  def read_pretrained(self) -> init_params.ByPath:
    shapes = Parameters(self.state_shapes.params, self.frozen_shapes)
    return init_params.by_path(self.task.pretrained(shapes))

  def compile_init(self, pretrained: init_params.ByPath) -> Callable[[], tuple[State, Tree]]:
    """Asks no other host, so any thread may call it. Calling its result runs on every device."""
    shardings = _shardings_of((self.state_shapes, self.frozen_shapes))
    shapes = Parameters(self.state_shapes.params, self.frozen_shapes)
    key = jax.random.key(self.config.seed)
    given = init_params.put(self._initializer.drawn_one_by_one(key, pretrained), shapes)
    compiled = jax.jit(self._new_state, out_shardings=shardings).lower(key, given).compile()
    return functools.partial(compiled, key, given)

  def init(self) -> tuple[State, Tree]:
    """A new run's state and frozen parameters, made shard by shard."""
    return self.compile_init(self.read_pretrained())()

  # Batches.

  def inputs(self, step: int, spare: int = 0) -> StepInputs:
    """Those of `step`, which counts from 0. Packing leaves `spare` rows more than it needs."""
    batch_size, packed_share = self.task.rows_in(step), 1.0
    local = sharding.local_rows(batch_size, self.mesh)
    if self.config.get("data.pack"):
      passes = self.microbatches(batch_size)
      size = batch_size // (passes.count * passes.shards)
      whole = self.task.batch(step, np.arange(batch_size))  # Hosts must agree on a shape.
      places = packing.plan_places(whole["segment_ids"], size, spare)
      rows: Batch = {name: x[local] for name, x in {**whole, packing.PLACES: places}.items()}
      packed_share = places.shape[-1] / places[:size, ..., 0].size
    else:
      rows = self.task.batch(step, local)
    tokens = int(np.count_nonzero(rows.get("segment_ids", 0))) * batch_size // len(local)
    shared = sharding.put_whole(self.task.shared(step), self.mesh)
    return StepInputs(sharding.put_rows(rows, self.mesh), shared, tokens, packed_share)

  def prefetch(self, steps: Iterable[int]) -> Generator[StepInputs]:
    """Each step's inputs, built on another thread while the devices work."""
    with ThreadPoolExecutor(1, thread_name_prefix="plmx-input") as pool:
      futures = (pool.submit(self.inputs, step) for step in steps)
      waiting = collections.deque(itertools.islice(futures, _PREFETCHED))
      while waiting:
        waiting.extend(itertools.islice(futures, 1))
        yield waiting.popleft().result()

  # The step.

  def traced_step(self, inputs: StepInputs) -> jax.stages.Traced:
    replicated = sharding.replicated(self.mesh)
    step = self._jit(
      functools.partial(train_step, self.task, self.microbatches(inputs.rows)),
      (_shardings_of(self.state_shapes), replicated),
      donate_argnums=0,
    )
    rates = _placed(self._rates, jax.tree.map(lambda _: replicated, self._rates))
    with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
      return step.trace(self.state_shapes, self.frozen_shapes, inputs.batch, inputs.shared, rates)

  def lowered_step(self, inputs: StepInputs) -> jax.stages.Lowered:
    traced = self.traced_step(inputs)
    ahead.compile_kernels(traced.jaxpr)
    with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
      return traced.lower()

  def compiled_step(
    self, inputs: StepInputs, meanwhile: Callable[[], object] = lambda: None
  ) -> jax.stages.Compiled:
    """The step for inputs of these shapes, compiled when they are first met.

    `meanwhile` may start other work, once only XLA is left to run, which leaves most cores idle.
    """
    shapes = tuple(x.shape for x in jax.tree.leaves((inputs.batch, inputs.shared)))
    key = shapes, self.execution.microbatch_size, self.execution.remat
    if key not in self._compiled:
      start = time.perf_counter()
      lowered = self.lowered_step(inputs)
      meanwhile()
      self._compiled[key] = lowered.compile()
      self.compile_seconds += time.perf_counter() - start
    return self._compiled[key]

  @functools.cached_property
  def _device_rates(self) -> schedules.Rates:
    return sharding.put_whole(self._rates, self.mesh)

  def step(self, state: State, frozen: Tree, inputs: StepInputs) -> tuple[State, Scalars]:
    """Queues one update and returns at once. It consumes `state`, whose buffers are reused."""
    step = self.compiled_step(inputs)
    return step(state, frozen, inputs.batch, inputs.shared, self._device_rates)

  # Evaluation.

  @functools.cached_property
  def _eval_step(self) -> jax.stages.Wrapped:
    return self._jit(functools.partial(eval_step, self.task), sharding.replicated(self.mesh))

  def evaluate(self, params: Tree, frozen: Tree, watchdog: Watchdog | None = None) -> Evaluation:
    """The task's metrics, with every evaluation row counted exactly once."""
    return self._evaluate(self.task, "eval", params, frozen, watchdog)

  def test(self, params: Tree, frozen: Tree, watchdog: Watchdog | None = None) -> dict[str, float]:
    """The same on the task's test rows, if it has any."""
    task = self.task.for_test()
    return self._evaluate(task, "test", params, frozen, watchdog).scores if task else {}

  def _evaluate(
    self, task: Task, prefix: str, params: Tree, frozen: Tree, watchdog: Watchdog | None
  ) -> Evaluation:
    if not (total := task.eval_rows):
      return Evaluation({})
    size = self.execution.microbatch_size * sharding.row_shards(self.mesh)
    local, parts = sharding.local_rows(size, self.mesh), []
    shared = sharding.put_whole(task.eval_shared(), self.mesh)
    for start in range(0, total, size):
      if watchdog:
        watchdog.note(Activity.SCORING, start + 1, total)
      # The last batch is filled with copies of the last row, which are cut off again below.
      # Every host builds all of it, so that they agree on its shape.
      whole = task.eval_batch(np.minimum(np.arange(start, start + size), total - 1))
      batch = sharding.put_rows(jax.tree.map(lambda x: np.asarray(x)[local], whole), self.mesh)
      with jax.set_mesh(self.mesh):
        parts.append(jax.device_get(self._eval_step(params, frozen, batch, shared)))
    rows = jax.tree.map(lambda *pieces: np.concatenate(pieces)[:total], *parts)

    def means(sums: Mapping[str, np.ndarray]) -> dict[str, float]:
      found = {}
      for name, values in sums.items():
        weight = np.sum(rows["weights"].get(name, total), dtype=np.float64)
        found[name] = float(values.sum(dtype=np.float64) / weight) if weight else math.nan
      return found

    losses = means(rows["losses"])
    scores = ({"loss": sum(losses.values())} if losses else {}) | losses | means(rows["metrics"])
    scores |= {name: np.asarray(x).item() for name, x in task.score(rows["outputs"]).items()}
    named = {f"{prefix}/{name}": value for name, value in scores.items()}
    return Evaluation(named, task.plots(rows["outputs"]), rows["outputs"])
