"""Finds the micro-batch and the recomputation with which a step fits in a device's memory."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import jax

from plmx import hosts, log
from plmx.data import packing
from plmx.errors import Error
from plmx.tasks.base import Batch, Context, Task, Tree
from plmx.train import faults, hardware, sparse
from plmx.train.trainer import StepInputs, Trainer

_USABLE = 0.92  # The allocator cannot hand out every last byte.
_PROBE_ROWS = 1024  # So many that the weights vanish beside the activations.


class TooLarge(Error):
  """The step does not fit in a device's memory."""


def bytes_on_one_device(tree: Tree) -> int:
  def one(leaf: jax.Array | jax.ShapeDtypeStruct) -> int:
    shape = leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape
    return math.prod(shape) * leaf.dtype.itemsize

  return sum(map(one, jax.tree.leaves(tree)))


def bytes_needed(compiled: jax.stages.Compiled) -> int:
  """On one device, by the compiler's own count."""
  memory: Any = compiled.memory_analysis()
  held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
  # TPUs count scratch space only in the peak.
  return max(held + memory.temp_size_in_bytes, memory.peak_memory_in_bytes)


def bytes_refused(message: str) -> int:
  """What a TPU's compiler says that a step would have needed, or 0."""
  found = re.search(r"(?:Used |\()([\d.]+)G(?: of|\) exceeds)", message)
  return int(float(found[1]) * 2**30) if found else 0


def largest_that_fits(
  rows: int,
  limit: int,
  fixed: int,
  per_row: float,
  measure: Callable[[int], int],
  climbs: bool = True,
) -> int | None:
  """The largest divisor of `rows` whose `measure` is within `limit`, or None if there is none.

  Measuring means compiling, which can take a minute. So the estimate fixed + size * per_row picks
  each size to try, and each measurement corrects the estimate. Unless it `climbs`, the first size
  that fits will do.
  """
  usable = limit * _USABLE
  sizes = [size for size in range(1, rows + 1) if rows % size == 0]
  best = None
  while sizes:
    likely = [size for size in sizes if fixed + size * per_row <= usable]
    if best and not likely:
      break
    size = max(likely, default=sizes[0])
    needed = measure(size)
    per_row = max(needed - fixed, 1) / size
    if needed <= usable:
      best, sizes = size, [larger for larger in sizes if larger > size and climbs]
    else:
      sizes = [smaller for smaller in sizes if smaller < size]
  return best


def activation_bytes(trainer: Trainer, inputs: StepInputs) -> float:
  """What one row's forward pass keeps for the backward pass."""

  def saved(params: Tree, frozen: Tree, shared: Tree, batch: Batch, carry: Tree) -> Tree:
    def forward(params: Tree) -> tuple:
      output = trainer.task.forward(params, batch, Context(True, frozen, shared, carry))
      return dict(output.losses), output.outputs

    return jax.vjp(forward, params)[1]

  unpacked = {name: x for name, x in inputs.batch.items() if name != packing.PLACES}
  rows = jax.tree.map(
    lambda x: jax.ShapeDtypeStruct((_PROBE_ROWS, *x.shape[1:]), x.dtype),
    (unpacked, trainer.state_shapes.carry),
  )
  whole = jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype),
    (trainer.state_shapes.params, trainer.frozen_shapes, inputs.shared),
  )
  one_device = trainer.mesh.abstract_mesh.update(axis_sizes=(1,) * len(trainer.mesh.axis_names))
  with jax.sharding.use_abstract_mesh(one_device):
    kept = jax.eval_shape(saved, *whole, *rows)
  total = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))
  return inputs.packed_share * total / _PROBE_ROWS


def _differentiated(trainer: Trainer, inputs: Callable[[], StepInputs]) -> Tree:
  """The shapes of the parameters that get a gradient: under a sparse update, only some rows."""
  task, params = trainer.task, trainer.state_shapes.params
  if type(task).select is Task.select:
    return params

  def take(params: Tree, batch: Batch, shared: Tree) -> Tree:
    return sparse.take(params, task.select(batch, shared).rows)

  return jax.eval_shape(take, params, *inputs()[:2])


def fit(
  trainer: Trainer,
  limit: int | None = None,
  shapes: StepInputs | None = None,
  meanwhile: Callable[[], object] = lambda: None,
) -> Trainer:
  """`trainer` under the fastest execution that fits, with its largest step compiled.

  Only what the config leaves open is varied, and recomputing comes last, since it is slower. For
  absent devices, give their `limit` in bytes and the `shapes` of a step's inputs.
  """
  config, mesh, needed = trainer.given_config, trainer.mesh, 0
  room = limit or min(hosts.gather(hardware.memory_limit(mesh.local_devices[0])))

  def inputs() -> StepInputs:
    return shapes or trainer.inputs(trainer.task.largest_step, spare=1)

  def measure(size: int) -> int:
    nonlocal trainer, needed
    trainer = trainer.under(dataclasses.replace(trainer.execution, microbatch_size=size))
    again = f" again, for {size} row(s) per device and pass" if needed else ""
    log.info(f"Compiling the step{again}.")
    try:
      needed = bytes_needed(trainer.compiled_step(inputs(), meanwhile))
    except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses what does not fit.
      if not hosts.is_out_of_memory(error):
        raise
      needed = max(bytes_refused(str(error)), room + 1)
    needed = max(hosts.gather(needed))
    return needed

  fastest = trainer.execution
  climbs = mesh.devices.flat[0].platform != "cpu"  # There, more rows at once are no faster.
  # Beside the state there is a gradient, and under accumulation the sum of the gradients.
  params = _differentiated(trainer, inputs)
  fixed = bytes_on_one_device((trainer.state_shapes, trainer.frozen_shapes, params, params))
  for remat in ("none", "layers") if config.model.remat == "auto" else (config.model.remat,):
    trainer = trainer.under(dataclasses.replace(fastest, remat=remat))
    if config.microbatch_size:
      size = fastest.microbatch_size if measure(fastest.microbatch_size) <= room else None
    else:
      per_row = activation_bytes(trainer, inputs())
      size = largest_that_fits(fastest.microbatch_size, room, fixed, per_row, measure, climbs)
    if size:
      return trainer.under(dataclasses.replace(trainer.execution, microbatch_size=size))
  raise TooLarge(
    f"A step with {trainer.execution.microbatch_size} row(s) per pass needs {needed / 2**30:.1f} "
    f"GiB on each device, but there is room for {room / 2**30:.1f} GiB. "
    f"{faults.less_memory(trainer.execution)}"
  )
