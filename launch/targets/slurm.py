"""A Slurm job that saves and requeues itself before its time limit."""

import argparse
import os
import re
import shlex
import sys
from pathlib import Path

from plmx import storage
from plmx.config.flags import positive
from plmx.errors import Error
from plmx.launch import bundle
from plmx.launch.job import ATTEMPTS, FOLDER, PASSING_STATUSES, Job, is_below, name_of
from plmx.launch.plan import LaunchPlan, call

_NODES_OWN = ("/tmp", "/var/tmp", "/dev/shm", "/run")
_CPUS_PER_GPU, _MEMORY_PER_GPU = 4, "24G"
_SCRIPT = """\
#!/bin/bash
export PYTHONPATH={path}
{python} -P -m plmx.launch.pins {pins} || exit
# USR1 comes before the time limit. On TERM, plmx saves and exits.
trap 'is_late=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
for _ in {{1..{attempts}}}; do
  srun --wait=120 {main} &
  step=$!
  wait $step
  status=$?
  if [ -n "$is_late" ]; then
    wait $step
    status=$?
    break
  fi
  # These are tried again on the same nodes.
  case $status in {passing}) sleep 30 ;; *) break ;; esac
  [ -n "$is_late" ] && break
done
# 2 is a mistake, which would only happen again.
if [ -n "$is_late" ] && [ $status -ne 0 ] && [ $status -ne 2 ]; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument("--nodes", type=positive, default=1, metavar="N")
  parser.add_argument("--gpus_per_node", metavar="[TYPE:]N")
  parser.add_argument("--time", default="24:00:00", help="each stretch's limit (default: 24:00:00)")
  parser.add_argument(
    "--save_seconds", type=positive, default=300, metavar="N", help="left for saving (default: 300)"
  )
  parser.add_argument(
    "--sbatch",
    action="append",
    default=[],
    metavar="FLAG",
    help="for sbatch, such as --sbatch=--partition=gpu",
  )


def _stage_root(workdir: str) -> Path:
  """The nodes share the current folder, as they do the interpreter."""
  if storage.is_remote(workdir):
    return Path(FOLDER, name_of(workdir)).resolve()
  return Path(workdir, FOLDER)


def _log(workdir: str) -> Path:
  return _stage_root(workdir) / "slurm.log"


def _share_of_a_node(arguments: argparse.Namespace) -> list[str]:
  """Left alone, Slurm gives a task one CPU and that CPU's memory. The user's own flags count."""

  def is_given(flags: str) -> bool:
    return any(re.match(flags, flag) for flag in arguments.sbatch)

  has_cpus, has_memory = is_given("-c|--cpus-per-"), is_given("--mem(=|-per-)")
  if is_given("--exclusive$"):
    return []
  if not arguments.gpus_per_node and not is_given("-G|--gpus|--gres=.*gpu"):
    # Then plmx takes every core, or every GPU that Slurm does not know of.
    return [] if has_cpus or is_given("-s|--oversubscribe") else ["--exclusive"]
  cpus = [] if has_cpus else [f"--cpus-per-gpu={_CPUS_PER_GPU}"]
  return cpus if has_memory else [*cpus, f"--mem-per-gpu={_MEMORY_PER_GPU}"]


def start(job: Job, arguments: argparse.Namespace) -> LaunchPlan:
  def is_shared(place: str) -> bool:
    return not is_below(os.path.realpath(place), _NODES_OWN)

  if not storage.is_remote(job.workdir) and not is_shared(job.workdir):
    raise Error(
      f"--workdir is {job.workdir}, which each node has for itself and loses with the job. Choose "
      "a folder on the shared file system."
    )
  job.check(is_shared, has_our_files=True)
  code, name = bundle.collect(job.experiment, "cuda", job.modules()), name_of(job.workdir)
  stage = _stage_root(job.workdir) / code.fingerprint
  script = _SCRIPT.format(
    path=shlex.quote(f"{stage}:{stage / bundle.CODE}"),
    attempts=ATTEMPTS,
    passing=PASSING_STATUSES,
    python=shlex.quote(sys.executable),
    pins=shlex.quote(str(stage / bundle.PINS)),
    main=shlex.join([sys.executable, *job.arguments(str(stage / code.experiment))]),
  )
  submit = [
    *("sbatch", "--parsable", f"--job-name={name}", f"--nodes={arguments.nodes}"),
    *([f"--gpus-per-node={arguments.gpus_per_node}"] if arguments.gpus_per_node else []),
    *_share_of_a_node(arguments),
    *("--ntasks-per-node=1", f"--time={arguments.time}", "--requeue", "--dependency=singleton"),
    f"--signal=B:USR1@{arguments.save_seconds}",
    f"--output={str(_log(job.workdir)).replace('%', '%%')}",
    *("--open-mode=append", *arguments.sbatch, str(stage / "job.sh")),
  ]
  return LaunchPlan(
    [submit], stage, code, {"job.sh": script}, lambda _: {"name": name, "job": call(submit)}
  )


def status(workdir: str, _: argparse.Namespace) -> LaunchPlan:
  fields = "--format=%i %T %M %R"
  return LaunchPlan(
    [["squeue", "--me", "--noheader", "--states=all", f"--name={name_of(workdir)}", fields]]
  )


def logs(workdir: str, _: argparse.Namespace) -> LaunchPlan:
  return LaunchPlan([["tail", "--lines=200", str(_log(workdir))]], streams=True)


def stop(workdir: str, _: argparse.Namespace) -> LaunchPlan:
  return LaunchPlan([["scancel", f"--name={name_of(workdir)}"]])
