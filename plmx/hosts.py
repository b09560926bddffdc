"""How the processes of a job find each other and agree.

Every process makes each of these calls, in the same order. A plain local run joins nothing, and
asks nobody.
"""

import contextlib
import glob
import importlib.util
import json
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from plmx import log
from plmx.errors import Error, TemporaryError

_Result = TypeVar("_Result")
_BLOCK = 4096  # Messages are padded to whole blocks, so that few shapes compile.
_LEAVING_SECONDS = 10
_GPU_FILES = "/dev/nvidia[0-9]*"


def is_leader() -> bool:
  """Process 0 makes every choice, and writes every file but the checkpoints' arrays."""
  return jax.process_index() == 0


def name() -> str:
  return f"process {jax.process_index()} ({socket.gethostname()})"


def is_out_of_memory(error: Exception) -> bool:
  is_on_device = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
  return isinstance(error, MemoryError) or (is_on_device and "RESOURCE_EXHAUSTED" in str(error))


def gather(value: Any) -> list[Any]:
  """Each process's JSON value."""
  if jax.process_count() == 1:
    return [value]
  message, size = json.dumps(value).encode(), _BLOCK
  while True:
    block = (len(message).to_bytes(4) + message).ljust(size)[:size]
    rows = multihost_utils.process_allgather(np.frombuffer(block, np.uint8))
    ends = [4 + int.from_bytes(row[:4].tobytes()) for row in rows]
    if max(ends) <= size:
      return [json.loads(row[4:end].tobytes()) for row, end in zip(rows, ends, strict=True)]
    size = -(-max(ends) // _BLOCK) * _BLOCK


def on_each(work: Callable[[], _Result]) -> _Result:
  """This process's result. A mistake that any process meets is raised on all."""
  if jax.process_count() == 1:
    return work()
  result: Any = None
  try:
    result, mistake = work(), None
  except Error as error:
    mistake = name(), str(error), isinstance(error, TemporaryError)
  mistakes = gather(mistake)
  for who, message, is_temporary in filter(None, mistakes):
    kind = TemporaryError if is_temporary else Error
    raise kind(message if all(mistakes) else f"On {who}: {message}")
  return result


def on_leader(work: Callable[[], _Result]) -> _Result:
  """The leader's JSON result, on every process."""
  return gather(on_each(work if is_leader() else lambda: None))[0]


def require_same(values: Mapping[str, Any]) -> None:
  (first, ours), *others = gather((name(), values))
  for other, theirs in others:
    for key in {**ours, **theirs}:
      if ours.get(key) != theirs.get(key):
        raise Error(
          f"{key} is {ours.get(key)!r} on {first}, but {theirs.get(key)!r} on {other}. Give every "
          "host the same command, code and data."
        )


class Poll:
  """The highest of a number on each process, asked at every step.

  Among several, each answer is to the question before. That one is ready, so nobody waits.
  """

  def __init__(self) -> None:
    mesh = Mesh(np.array(jax.devices()), "devices")
    self._by_device = NamedSharding(mesh, PartitionSpec("devices"))
    self._highest = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
    self._pending: Any = 0

  def ask(self, number: int) -> int:
    if jax.process_count() == 1:
      return number
    own = np.full(jax.local_device_count(), number, np.int32)
    asked = self._highest(jax.make_array_from_process_local_data(self._by_device, own))
    answer, self._pending = self._pending, asked
    return int(answer)


def _by_hand(coordinator: str | None, count: int | None, number: int | None) -> dict[str, Any]:
  if coordinator is None or count is None or number is None:
    raise Error("--coordinator, --num_processes and --process_id go together. Give all three.")
  host, _, port = coordinator.rpartition(":")
  if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
    raise Error(f"--coordinator is {coordinator!r}. Write HOST:PORT, where HOST runs process 0.")
  if not 0 <= number < count:
    raise Error(f"--process_id is {number}. Of {count} processes, it must be 0 to {count - 1}.")
  is_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
  return {
    "coordinator_address": coordinator,
    "coordinator_bind_address": coordinator if is_loopback else None,  # None is every interface.
    "num_processes": count,
    "process_id": number,
    "cluster_detection_method": "deactivate",
  }


def _tasks_on_this_node(env: Mapping[str, str]) -> int:
  """Slurm writes 8 tasks on each of two nodes and 4 on a third as 8(x2),4."""
  groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
  each = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
  return each[int(env["SLURM_NODEID"])]


def _visible_gpus(env: Mapping[str, str]) -> int:
  """Slurm sets CUDA_VISIBLE_DEVICES only where GPUs are among its resources."""
  if "CUDA_VISIBLE_DEVICES" in env:
    return len([name for name in env["CUDA_VISIBLE_DEVICES"].split(",") if name])
  if env.get("JAX_PLATFORMS") == "cpu":
    return 0
  return sum(os.access(path, os.R_OK | os.W_OK) for path in glob.glob(_GPU_FILES))


def _slurm_gpus(env: Mapping[str, str]) -> list[int] | None:
  """This task's share of the GPUs that it sees. Left alone, JAX would take just one."""
  visible = _visible_gpus(env)
  tasks, place = _tasks_on_this_node(env), int(env["SLURM_LOCALID"])
  on_node = int(env.get("SLURM_GPUS_ON_NODE", visible))
  if "SLURM_GPUS_PER_TASK" in env or visible < on_node:  # Slurm has shared them out already.
    return list(range(visible)) or None
  if visible % tasks:
    raise Error(f"{tasks} tasks cannot share a node's {visible} GPUs. Use --ntasks-per-node=1.")
  share = visible // tasks
  return list(range(place * share, (place + 1) * share)) or None


def _has_tpu(env: Mapping[str, str]) -> bool:
  wanted = "tpu" in (env.get("JAX_PLATFORMS") or "tpu")
  has_chips = bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
  return wanted and has_chips and importlib.util.find_spec("libtpu") is not None


def job_of(
  env: Mapping[str, str],
  coordinator: str | None = None,
  count: int | None = None,
  number: int | None = None,
) -> dict[str, Any] | None:
  """The arguments for JAX's distributed runtime, or None for a process that is alone."""
  if (coordinator, count, number) != (None, None, None):
    job = _by_hand(coordinator, count, number)
    return job if job["num_processes"] > 1 else None
  if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # Only within srun.
    job = {"cluster_detection_method": "slurm"}
    if env["SLURM_STEP_NUM_NODES"] == "1":
      address = f"127.0.0.1:{61440 + int(env['SLURM_JOB_ID']) % 4096}"
      job = _by_hand(address, int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_PROCID"]))
    return job | {"local_device_ids": _slurm_gpus(env)}
  # Colab and Kaggle name their one host, and have no metadata server to ask for others.
  is_one_host = env.get("TPU_WORKER_HOSTNAMES") and "," not in env["TPU_WORKER_HOSTNAMES"]
  is_alone = (is_one_host or env.get("TPU_SKIP_MDS_QUERY")) and not (
    "," in env.get("TPU_WORKER_HOSTNAMES", "") or "MEGASCALE_NUM_SLICES" in env
  )
  return {} if not is_alone and _has_tpu(env) else None


def join(coordinator: str | None, count: int | None, number: int | None) -> bool:
  """Whether this process is now one of several."""
  if (job := job_of(os.environ, coordinator, count, number)) is None:
    return False
  log.info("Waiting for the job's other processes, for up to 5 minutes.")
  jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
  try:
    jax.distributed.initialize(**job)
  except (RuntimeError, ValueError) as error:
    kind = Error if isinstance(error, ValueError) else TemporaryError  # A host may be late.
    raise kind(
      f"This process could not join its job ({str(error).strip()[:200]}). Start the same command "
      "on every host, each with its own --process_id."
    ) from None
  if jax.process_index():
    log.mute_progress()
  _keep_stdout_for_results()
  return True


def _keep_stdout_for_results() -> None:
  """Between CPU hosts, JAX's Gloo prints there from C++, in the middle of the JSON."""
  sys.stdout.flush()
  sys.stdout = open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115
  os.dup2(2, 1)


def leave(status: int) -> NoReturn:
  """Ends the process without waiting for hosts that may be dead, as a normal exit would."""

  def say_goodbye() -> None:
    with contextlib.suppress(Exception):
      jax.distributed.shutdown()

  sys.stdout.flush()
  sys.stderr.flush()
  signal.signal(signal.SIGTERM, signal.SIG_IGN)
  goodbye = threading.Thread(target=say_goodbye, daemon=True)
  goodbye.start()
  goodbye.join(_LEAVING_SECONDS)
  os._exit(status)
