"""A real one-node Slurm, in a network namespace that has only loopback."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time

import pytest

from plmx.checkpoints.layout import steps_in
from tests import support
from tests.launch.conftest import REMOTE, tool

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
SlurmUser=root
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=64 RealMemory=500000 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(tmp_path_factory):
  """Runs a command inside the cluster's namespace."""
  folder = tmp_path_factory.mktemp("slurm")  # Short, since a socket's path has 107 bytes at most.
  for name in ("slurmctld", "slurmd", "unshare", "nsenter", "ip"):
    tool(name)
  if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
    pytest.skip("Slurm listens on every interface, so it needs root, for a namespace of its own")
  host = socket.gethostname().partition(".")[0]
  (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder))
  for number in range(8):  # Slurm hands out whatever files it is told are GPUs.
    (folder / f"gpu{number}").touch()
  (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
  env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "JAX_NUM_CPU_DEVICES": "1"}
  # Slurm resolves even 127.0.0.1 only if the host has one more address.
  daemons = "ip link set lo up; ip addr add 127.0.0.2/8 dev lo; slurmctld -D & slurmd -D & "
  daemons += "echo; read _; kill $(jobs -p); sleep 2; kill -9 $(jobs -p)"  # A stuck job holds one.
  with (
    open(folder / "daemons.log", "w") as log,
    subprocess.Popen(
      ["unshare", "--net", "bash", "-c", daemons], stdin=-1, stdout=-1, stderr=log, env=env
    ) as cluster,
  ):
    cluster.stdout.readline()

    def inside(*command):
      enter = ["nsenter", f"--target={cluster.pid}", "--net"]
      return subprocess.check_output([*enter, *command], env=env, text=True)

    try:
      yield inside
    finally:
      subprocess.run(["nsenter", f"--target={cluster.pid}", "--net", "scancel", "--me"], env=env)


def wait_for(condition, explain):
  deadline = time.monotonic() + 400
  while not condition():
    assert time.monotonic() < deadline, explain()
    time.sleep(0.5)


def test_a_task_gets_cpus_and_memory_for_its_gpus(project, no_code, slurm, capsys):
  def allocation(*flags):
    flags = ("--config=nezha_tiny", *REMOTE, *flags, "--dry_run")
    _, (shown,), _ = support.command(capsys, "launch", "slurm", *flags)
    *submit, _ = shlex.split(shown["commands"][0])
    output = project / f"said{len(list(project.iterdir()))}"
    ask = "srun sh -c 'scontrol show job $SLURM_JOB_ID; echo $SLURM_CPUS_ON_NODE for the task.'"
    slurm(*submit, f"--output={output}", f"--wrap={ask}")
    wait_for(lambda: output.exists() and output.read_text(), lambda: slurm("squeue"))
    wait_for(lambda: "for the task." in output.read_text(), output.read_text)
    said = output.read_text()
    return int(re.search(r"(\d+) for the task", said)[1]), said

  cpus, said = allocation("--gpus_per_node=8")
  assert cpus == 32 and "MemPerTres=gres" in said and ":24576" in said
  cpus, said = allocation("--sbatch=--gres=gpu:2", "--sbatch=--mem=7G")
  assert cpus == 8 and "MinMemoryNode=7G" in said
  assert allocation("--gpus_per_node=8", "--sbatch=--cpus-per-task=5")[0] == 5
  assert allocation()[0] == 64


def test_a_job_of_two_tasks_saves_requeues_and_finishes(project, slurm):
  def launch(action, *flags):
    command = ("-m", "plmx", "launch", "slurm", action, "--workdir=run", *flags)
    return json.loads(slurm(sys.executable, *command))

  def log():
    return (project / "run/.launch/slurm.log").read_text()

  def state():
    now = slurm("squeue", "--noheader", "--states=all", "--format=%T").strip()
    assert now != "FAILED", log()
    return now

  # Until the file `go` exists, a step takes a second.
  (project / "own_masks.py").write_text(
    "import os, time\nfrom plmx.data.pretraining.masking import choose_tokens\n"
    "def choose(*given):\n  time.sleep(not os.path.exists('go'))\n  return choose_tokens(*given)\n"
  )
  settings = {"data.path": "corpus", "data.masking": "own_masks:choose", "data.seq_len": 24}
  settings |= {"model.num_layers": 1, "batch_size": 4, "steps": 30, "log_every": 1}
  settings |= {"model.hidden_size": 16, "model.dropout": 0, "model.attention_dropout": 0}
  flags = [f"--config.{key}={value}" for key, value in settings.items()]
  job = launch("start", "--config=nezha_tiny", "--sbatch=--ntasks-per-node=2", *flags)["job"]
  (project / "own_masks.py").write_text("The job has its own copy.")
  history = project / "run/metrics.jsonl"
  wait_for(lambda: state() and history.exists() and history.read_text(), log)
  assert launch("status")["output"].split()[:2] == [job, "RUNNING"]

  slurm("scancel", "--batch", "--signal=USR1", job)  # As Slurm does before the time limit.
  wait_for(lambda: state() == "PENDING", log)
  (saved,) = steps_in(project / "run/checkpoints")
  (project / "go").touch()
  wait_for(lambda: state() == "COMPLETED", log)
  assert launch("status")["output"].split()[:2] == [job, "COMPLETED"]
  assert "on 2 x cpu" in log() and f"from step {saved}." in log() and 0 < saved < 30
  assert support.history(project / "run", "step") == list(range(1, 31))
  assert launch("logs") == launch("stop") == {"output": ""}
