"""Test set-up: four CPU devices, no cloud look-ups, a private cache, and what makes tests quick."""

import atexit
import gc
import importlib.metadata
import os
import pathlib
import sys
import tempfile

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"  # Google's log-in library, and gcsfs, ask a metadata server.
os.environ["GCSFS_NO_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.update(
  WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"
)
# Tests spend their time compiling, which these make several times quicker. XLA aborts on a flag
# that it no longer has, hence the version.
_QUICK = (
  "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
  "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_opt_preset=FAST_COMPILE"
)
_OLDER = "--xla_cpu_use_fusion_emitters=false --xla_gpu_disable_gpuasm_optimizations=true"
_FLAGS = {"0.10": f"{_QUICK} {_OLDER}", "0.11": _QUICK, "0.12": _QUICK}
os.environ.setdefault("XLA_FLAGS", _FLAGS.get(importlib.metadata.version("jaxlib")[:4], ""))
# The workers fill the cores already, so a library's waiting threads would only spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def _roomy_memory_folder():
  """Runs write, sync and delete thousands of small files, which is slow on a disk."""
  if "TMPDIR" in os.environ or not os.access("/dev/shm", os.W_OK):
    return None
  about = os.statvfs("/dev/shm")
  can_run_scripts = not about.f_flag & os.ST_NOEXEC
  return "/dev/shm" if can_run_scripts and about.f_bavail * about.f_frsize > 8 << 30 else None


if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers and child processes share the parent's.
  _scratch = tempfile.TemporaryDirectory(prefix="plmx-", dir=(_memory := _roomy_memory_folder()))
  if _memory:  # Inside the folder that goes at the end, since pytest would keep three runs' files.
    os.environ["TMPDIR"] = tempfile.tempdir = _scratch.name
  os.environ["PLMX_CACHE"] = f"{_scratch.name}/cache"
  os.environ["HF_MODULES_CACHE"] = f"{_scratch.name}/modules"  # Where an export's code is copied.
  os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_scratch.name}/compiled"
  os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

# Where each core has a worker, it keeps to that core. Waking its many threads across cores is slow.
_CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
if os.environ.get("PYTEST_XDIST_WORKER_COUNT") == str(len(_CORES)):
  _number = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
  os.sched_setaffinity(0, [_CORES[_number % len(_CORES)]])

from tests import shapes

shapes.check_from_now_on()

from tests import support
from tests.emulator import emulated_bucket

# Workers take whole files. If one of these came last, the other workers would stand idle.
SLOWEST = (
  "test_benchmarks.py",
  "train/test_hosts.py",
  "test_mixing.py",
  "tasks/finetuning/test_training.py",
  "tasks/objectives/",
  "launch/",
  "test_notebooks.py",
  "test_compatibility.py",
  "tools/",
  "train/",
  "kernels/",
  "interop/",
  "models/",
  "tasks/",
  "",
)


def pytest_xdist_auto_num_workers():
  """Two take 11 GiB together. Two on a core would be an eighth slower."""
  return min(len(_CORES) or os.cpu_count(), 6)


def pytest_collection_modifyitems(items):
  items.sort(key=lambda item: [item.nodeid.startswith(f"tests/{s}") for s in SLOWEST].index(True))


def pytest_sessionfinish():
  gc.freeze()  # Or pytest would search all that was ever traced for garbage, several times.
  atexit.register(gc.unfreeze)


@pytest.fixture(scope="module", autouse=True)
def blank_charts():
  """Drawing is a tenth of a toy run. Modules that override this draw, as do child processes."""
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr("plmx.charts._draw", lambda *_: b"")
    yield


@pytest.fixture(scope="session")
def real_data():
  """The folder of real corpora and task files."""
  folder = os.environ.get("PLMX_TEST_DATA")
  if not folder:
    support.missing("needs real data: set PLMX_TEST_DATA")
  return pathlib.Path(folder).resolve()


@pytest.fixture(scope="session")
def toy_corpus(tmp_path_factory):
  """The folder of a prepared corpus whose every word says where it came from."""
  return support.prepare_toy_corpus(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def bucket():
  """The URL of a bucket in an emulator on loopback, where this process's clients are pointed."""
  with emulated_bucket() as url:
    yield url
