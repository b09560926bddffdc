"""`plmx plan`: compiles the real step for absent TPUs or GPUs, and says what it would take."""

import copy
import warnings
from typing import Any

import jax
import numpy as np

from plmx import log
from plmx.config import topologies
from plmx.config.defaults import Config
from plmx.config.flat import to_plain
from plmx.kernels.mesh import AXES
from plmx.tasks.base import configured
from plmx.tools import absent_devices, costs
from plmx.train import hardware, memory, sharding
from plmx.train.memory import TooLarge
from plmx.train.trainer import StepInputs, Trainer, make_task, resolve_steps

_GIB = 2**30


def _input_shapes(batch: Any, shared: Any, batch_size: int, mesh: jax.sharding.Mesh) -> StepInputs:
  def shape(x: Any, sizes: tuple[int, ...], lying: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(np.asarray(x).dtype)
    return jax.ShapeDtypeStruct(sizes, dtype, sharding=lying)

  return StepInputs(
    jax.tree.map(lambda x: shape(x, (batch_size, *x.shape[1:]), sharding.by_row(mesh)), batch),
    jax.tree.map(lambda x: shape(x, np.shape(x), sharding.replicated(mesh)), shared),
    tokens=0,
  )


def _kernels(lowered: jax.stages.Lowered) -> list[dict[str, Any]]:
  if "@triton_kernel_call" not in lowered.as_text():
    return []
  from plmx.kernels.triton import machine_code

  return [kernel._asdict() for kernel in machine_code.kernels_of(lowered)]


def _figures(
  trainer: Trainer, inputs: StepInputs, chip: topologies.Chip | topologies.Gpu
) -> dict[str, Any]:
  config, compiled = trainer.config, trainer.compiled_step(inputs)
  chips = trainer.mesh.size
  traffic = costs.traffic(compiled.as_text() or "", chips)
  flops = costs.product_flops(trainer.traced_step(inputs).jaxpr) / chips
  peak = hardware.peak_flops(trainer.mesh, config.model.dtype) / chips
  parts = {
    "computing": flops / peak,
    "memory": traffic.moved / chip.memory_gb_per_second / 1e9,
    "communicating": traffic.sent / chip.link_gb_per_second / 1e9,
  }
  # Within an operation computing overlaps memory traffic, but a step's operations are mostly bound
  # by one or the other. The truth should lie between full overlap and none.
  seconds = [max(parts.values()), sum(parts.values())]
  model_flops = trainer.task.flops_per_row
  return {
    "memory_per_chip_gib": memory.bytes_needed(compiled) / _GIB,
    "microbatch_size": config.microbatch_size,
    "passes": trainer.microbatches().count,
    "remat": config.model.remat,
    "model_flops_per_step": model_flops and model_flops * config.batch_size,
    "flops_per_chip": flops,
    "bytes_moved_per_chip": traffic.moved,
    "bytes_communicated_per_chip": traffic.sent,
    "kernels": _kernels(trainer.lowered_step(inputs)),
    "estimate": {
      "basis": "An estimate from these counts and the chip's peak rates; nothing ran.",
      "limited_by": max(parts, key=parts.__getitem__),
      "step_seconds": seconds,
      "run_hours": [each * config.steps / 3600 for each in seconds],
    },
  }


def plan(config: Config, name: str, slices: int = 1) -> dict[str, Any]:
  """If the step fits on no mesh of pure data parallelism, and none was asked for, tries FSDP."""
  topology = topologies.parse_slice_or_gpus(name)
  devices = absent_devices.of(topology, slices)
  # Without a GPU, JAX cannot read back a step that it finds in its cache, and compiles it again.
  warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
  # The data is opened as if for one device, and the built-in sample does not shrink the batch.
  alone = copy.deepcopy(config)
  alone.mesh.update(data=1, fsdp=1, tensor=1)
  alone.microbatch_size = 0
  task, _ = make_task(alone, devices=devices[:1])
  row, shared = task.batch(task.largest_step, np.arange(1)), task.shared(task.largest_step)
  asked = {key: config[key] for key in ("batch_size", "microbatch_size", "steps")}
  task = resolve_steps(configured(task, asked))

  if task.config.get("data.pack"):
    log.info("The plan is for rows that are not packed, which is the most that a step can take.")
  meshes = [dict(config.mesh)]
  if meshes == [{"data": -1, "fsdp": 1, "tensor": 1}]:
    meshes.append({"data": slices, "fsdp": -1, "tensor": 1})
  for settings in meshes:
    mesh = sharding.make_mesh(settings, devices)
    task = configured(task, {f"mesh.{axis}": mesh.shape[axis] for axis in AXES})
    sharding.check(task.config, mesh)
    trainer, inputs = Trainer(task, mesh), _input_shapes(row, shared, config.batch_size, mesh)
    about = {
      "topology": name,
      "chips": mesh.size,
      "mesh": {axis: mesh.shape[axis] for axis in AXES},
      "batch_size": config.batch_size,
      "parameters": trainer.num_parameters,
      "dtype": trainer.config.model.dtype,
      "attention": to_plain(trainer.config.model.get("attention")),
      "row_kernels": trainer.config.model.get("row_kernels"),
      "memory_limit_gib": topology.chip.memory_gib,
    }
    try:
      trainer = memory.fit(trainer, int(topology.chip.memory_gib * _GIB), inputs)
    except TooLarge as error:
      log.info(reason := str(error))
      continue
    if settings is not meshes[0]:
      log.info(f"It fits only with --config.mesh.fsdp={mesh.shape['fsdp']}.")
    figures = _figures(trainer, inputs, topology.chip)
    return about | {"fits": True, **figures, "compile_seconds": trainer.compile_seconds}
  return about | {"fits": False, "reason": reason}
