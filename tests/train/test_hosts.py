"""Two real processes on loopback, with two CPU devices each."""

import json
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import plmx
from plmx import hosts
from plmx.checkpoints import checksums
from plmx.checkpoints.layout import steps_in
from plmx.errors import TemporaryError
from plmx.train import faults, hardware
from tests import ernie_toys as knowledge_toys
from tests import support, xlnet_toys
from tests.tasks.finetuning import toys as finetuning_toys
from tests.tasks.test_contrastive import config_of as promcse_config
from tests.train import toy_tasks

# XLNet takes each of its steps on two processes in the runs that move.
METHODS = ("bert", "nezha", "linkbert", "ernie", "promcse", "tag")
MESHES = {"nezha": {"mesh.fsdp": 2, "mesh.tensor": 2}, "xlnet": {"mesh.fsdp": 4}}


def two_processes(arguments, **env):
  """Each one's exit status, output and log."""
  address = f"127.0.0.1:{support.free_port()}"
  options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
  options |= {"env": {**os.environ, "JAX_NUM_CPU_DEVICES": "2", **env}, "cwd": support.ROOT}
  both = [
    subprocess.Popen([sys.executable, *arguments(address, str(n))], **options) for n in (0, 1)
  ]
  try:
    outputs = [process.communicate(timeout=900) for process in both]
  finally:
    for process in both:
      process.kill()
  return [(process.returncode, *output) for process, output in zip(both, outputs, strict=True)]


@pytest.fixture(scope="module")
def job(toy_corpus, tmp_path_factory, bucket):
  """Everything that the two processes run, in one start."""
  top = tmp_path_factory.mktemp("hosts")
  words = xlnet_toys.write_corpus(top, xlnet_toys.counting)
  ernie = knowledge_toys.pretraining(top, optimizer__learning_rate=1e-3)
  linked = {"data.tokenizer": ernie.data.tokenizer}
  configs = {
    "bert": support.small_config(toy_corpus, "bert_tiny"),
    "nezha": support.small_config(toy_corpus, model__mlp_size=256),
    "xlnet": support.small_config(words, "xlnet_tiny", model__vocab_size=None),
    "linkbert": support.small_config(ernie.data.path, "linkbert_tiny", **linked),
    "ernie": ernie,
    "promcse": promcse_config(top, model__num_layers=1, log_every=1, microbatch_size=4),
    "tag": finetuning_toys.config("tag", top / "data", steps=4, log_every=1, eval_every=2),
  }
  spread = {
    name: support.changed(config, mesh__data=-1, **MESHES.get(name, {}))
    for name, config in configs.items()
  }
  plmx.run(support.changed(configs["xlnet"], stop_at_step=2), top / "one then two")
  line = toy_tasks.toy_config(toy_tasks.Line, checkpoint_minutes=1e-9)
  runs = {name: [(spread[name], top / name)] * 2 for name in METHODS} | {
    "one then two": [(spread["xlnet"], top / "one then two")] * 2,
    "two then one": [(support.changed(spread["xlnet"], stop_at_step=2), top / "two then one")] * 2,
    "other folders": [(line, top / "here"), (line, top / "there")],
    "other seeds": [(support.changed(line, seed=n), top / "seeds") for n in (0, 1)],
    "missing data": [
      (support.changed(spread["bert"], data__path=path), top / "missing")
      for path in (str(toy_corpus), str(top / "gone"))
    ],
    "bucket": [(support.changed(line, stop_at_step=2), f"{bucket}/two")] * 2,
    "bucket again": [(line, f"{bucket}/two")] * 2,
  }
  (top / "runs").write_bytes(pickle.dumps(list(runs.values())))
  both = two_processes(lambda *own: ["-m", "tests.train.job_worker", *own, str(top / "runs")])
  assert [status for status, *_ in both] == [0, 0], both[0][2] + both[1][2]
  said = [out.splitlines() for _, out, _ in both]
  assert said[0] == said[1]
  return top, configs, dict(zip(runs, said[0], strict=True))


def assert_alike(got, want):
  assert len(support.history(want)) == 4
  for ours, theirs in zip(support.without_clocks(got), support.without_clocks(want), strict=True):
    assert ours == pytest.approx(theirs, abs=1e-4)
  results = [json.loads((folder / "result.json").read_text()) for folder in (got, want)]
  assert results[0] == pytest.approx(results[1], abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_two_processes_give_the_losses_and_scores_of_one(job, method):
  top, configs, said = job
  plmx.run(configs[method], top / f"{method} alone")
  assert said[method] == "4"
  assert json.loads((top / method / "config.json").read_text())["devices"] == "4 x cpu"
  assert_alike(top / method, top / f"{method} alone")


def test_a_run_moves_between_one_process_and_two(job):
  top, configs, said = job
  assert (said["one then two"], said["two then one"]) == ("4", "2")
  assert json.loads((top / "one then two/config.json").read_text())["devices"] == "4 x cpu"
  for name in ("xlnet alone", "two then one"):
    plmx.run(configs["xlnet"], top / name)
  for name in ("one then two", "two then one"):
    assert_alike(top / name, top / "xlnet alone")


def test_hosts_that_differ_fail_at_the_start(job):
  top, _, said = job
  assert "On process 1" in said["other folders"] and "not the folder" in said["other folders"]
  assert "seed is 0 on process 0" in said["other seeds"]
  assert "On process 1" in said["missing data"] and "gone" in said["missing data"]
  assert not list(top.glob("here/config.json"))


def test_two_processes_share_a_bucket(job):
  assert (job[2]["bucket"], job[2]["bucket again"]) == ("2", "4")


# The main job, with a fifth of the usual waits for a silent host.
IMPATIENT = """
import functools, runpy, jax
from plmx.train import faults
faults._SUSPICIOUS_SECONDS /= 5
join = jax.distributed.initialize
jax.distributed.initialize = functools.partial(join, heartbeat_timeout_seconds=20)
runpy.run_module("plmx.main", run_name="__main__")
"""


def troubled(folder, trouble, *flags):
  (folder / "toy.py").write_text(
    "from tests.train.toy_tasks import *\n"
    "def get_config(): return toy_config(Troubled, steps=99, checkpoint_every=2)"
  )
  main = ["-c", IMPATIENT, "--config", str(folder / "toy.py"), "--workdir", str(folder / "run")]
  main += flags
  return two_processes(
    lambda at, n: [*main, "--coordinator", at, "--num_processes", "2", "--process_id", n],
    PLMX_TEST_TROUBLE=trouble,
  )


def test_sigterm_to_one_host_saves_and_stops_both(tmp_path):
  both = troubled(tmp_path, "SIGTERM")
  assert [status for status, *_ in both] == [-signal.SIGTERM] * 2, both
  last = support.history(tmp_path / "run", "step")[-1]
  assert last < 10 and steps_in(tmp_path / "run/checkpoints")[-1] == last


@pytest.fixture(scope="module")
def silent(tmp_path_factory):
  """How jobs end in which a host falls silent. They sit out their waits together."""
  troubles = {
    "dead": ("SIGKILL", "--config.checkpoint_every=0"),
    "dead in a save": ("SIGKILL", "--config.checkpoint_every=1"),
    "stuck": ("stuck", "--config.stall_minutes=0.2"),
  }
  jobs = {}
  with ThreadPoolExecutor() as pool:
    for name, trouble in troubles.items():
      folder = tmp_path_factory.mktemp("silent")
      jobs[name] = folder / "run/checkpoints", (job := pool.submit(troubled, folder, *trouble))
      while not (job.done() or (folder / "run/metrics.jsonl").exists()):  # Starting takes the core.
        time.sleep(0.1)
  return {name: (checkpoints, job.result()) for name, (checkpoints, job) in jobs.items()}


@pytest.mark.parametrize("trouble", ["dead", "dead in a save"])
def test_a_dead_host_ends_the_job_with_a_message(silent, trouble):
  checkpoints, ((status, _, log), _) = silent[trouble]
  assert status not in (0, None) and "a host may have died" in log, log
  for step in steps_in(checkpoints):
    assert checksums.verify(checkpoints / str(step)) is None


def test_a_stuck_host_ends_the_job_and_says_where(silent):
  checkpoints, both = silent["stuck"]
  assert all(status for status, *_ in both)
  assert "process 1" in both[1][2] and "making the batch of step 6" in both[1][2], both
  assert steps_in(checkpoints)[-1] == 4


@pytest.mark.parametrize("resumes", [False, True])
def test_the_stall_watch_covers_compiling(tmp_path, monkeypatch, capsys, resumes):
  config, ended = toy_tasks.toy_config(toy_tasks.Line), threading.Event()
  if resumes:
    plmx.run(support.changed(config, stop_at_step=1), tmp_path)
  hours = [0]

  def wait_for_other_hosts(*_):
    hours[0] = 24
    assert ended.wait(20)
    raise SystemExit

  # Only the watch takes this process for one of two, and sees the hours pass.
  several = types.SimpleNamespace(process_count=lambda: 2, errors=jax.errors)
  monkeypatch.setattr(faults, "jax", several)
  monkeypatch.setattr(faults, "time", types.SimpleNamespace(monotonic=lambda: hours[0] * 3600))
  monkeypatch.setattr(faults, "os", types.SimpleNamespace(_exit=lambda _: ended.set()))
  lowered = types.SimpleNamespace(compile=wait_for_other_hosts)
  monkeypatch.setattr("plmx.train.trainer.Trainer.lowered_step", lambda *_: lowered)
  with pytest.raises(SystemExit):
    plmx.run(config, tmp_path)
  assert "compiling the step for 30 minutes" in capsys.readouterr().err


@pytest.mark.parametrize(
  "backend, processes, compilations", [("gpu", 2, 2), ("gpu", 1, 1), ("tpu", 2, 1)]
)
def test_a_gpu_leader_that_resumes_does_its_share_of_the_tuning(
  monkeypatch, backend, processes, compilations
):
  """The others, which write no cache, would wait for that."""
  machine = {"process_count": lambda: processes, "default_backend": lambda: backend}
  monkeypatch.setattr(hardware, "jax", types.SimpleNamespace(config=jax.config, **machine))
  events, factor = [], random.random()

  def note(event, **_):
    events.append(event)

  jax.jit(lambda x: x + factor).lower(1.0).compile()  # As hosts do when they first agree.
  jax.monitoring.register_event_listener(note)
  try:
    for _ in ("first run", "resumed"):
      hardware.enable_compilation_cache()
      jax.jit(lambda x: x * factor).lower(1.0).compile()
  finally:
    jax.monitoring.unregister_event_listener(note)
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()
  assert 2 - events.count("/jax/compilation_cache/cache_hits") == compilations


SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1"}
EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}


@pytest.mark.parametrize(
  "tasks, place, gpus, want",
  [
    ("1(x2)", 0, EIGHT, list(range(8))),
    ("8(x2)", 5, EIGHT, [5]),
    ("8,2", 1, EIGHT, [4, 5, 6, 7]),
    ("8(x2)", 5, EIGHT | {"CUDA_VISIBLE_DEVICES": "5"}, [0]),
    ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
  ],
)
def test_slurm_tasks_use_every_gpu_once(tasks, place, gpus, want):
  env = SRUN | gpus | {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(place)}
  assert hosts.job_of(env) == {"cluster_detection_method": "slurm", "local_device_ids": want}


@pytest.mark.parametrize(
  "tasks, place, env, want",
  [
    ("1(x2)", 0, {}, [0, 1, 2, 3]),
    ("2(x2)", 1, {}, [2, 3]),
    ("3(x2)", 1, {"JAX_PLATFORMS": "cpu"}, None),
    ("3(x2)", 1, {"CUDA_VISIBLE_DEVICES": ""}, None),
  ],
)
def test_so_they_do_where_slurm_knows_of_no_gpus(tmp_path, monkeypatch, tasks, place, env, want):
  for name in ("0", "1", "2", "3", "ctl", "-uvm"):
    (tmp_path / f"nvidia{name}").touch()
  monkeypatch.setattr(hosts, "_GPU_FILES", hosts._GPU_FILES.replace("/dev", str(tmp_path)))
  env = SRUN | env | {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(place)}
  assert hosts.job_of(env)["local_device_ids"] == want


def test_a_late_host_is_nobodys_mistake(monkeypatch):
  def time_out(**_):
    raise jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED: Barrier timed out.")

  monkeypatch.setattr(jax.distributed, "initialize", time_out)
  with pytest.raises(TemporaryError, match="could not join"):
    hosts.join("127.0.0.1:1", 2, 0)


def test_only_a_job_of_several_is_joined(monkeypatch):
  assert hosts.job_of({}) is None
  assert hosts.job_of({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8"}) is None  # Outside srun.
  monkeypatch.setattr(hosts, "_has_tpu", lambda _: True)
  assert hosts.job_of({}) == hosts.job_of({"TPU_WORKER_HOSTNAMES": "a,b"}) == {}
  assert hosts.job_of({"TPU_WORKER_HOSTNAMES": "localhost"}) is None
  for flags, words in [
    (("a:1", 2), "all three"),
    (("a", 2, 0), "HOST:PORT"),
    (("a:1", 2, 2), "0 to 1"),
  ]:
    with pytest.raises(plmx.Error, match=words):
      hosts.job_of({}, *flags)
