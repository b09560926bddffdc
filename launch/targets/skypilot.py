"""A SkyPilot managed job, on Kubernetes or a cloud. SkyPilot restarts it after a preemption."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from plmx import files, log, storage
from plmx.config.flags import positive
from plmx.errors import Error
from plmx.launch import bundle
from plmx.launch.job import ATTEMPTS, PASSING_STATUSES, Job, is_below, name_of
from plmx.launch.plan import LaunchPlan

_PORT = 8476
_JOINS = (
  f'--coordinator "$(head -n 1 <<< "$SKYPILOT_NODE_IPS"):{_PORT}" '
  '--num_processes "$SKYPILOT_NUM_NODES" --process_id "$SKYPILOT_NODE_RANK"'
)
# SkyPilot's own restart would give the machines back first.
_RUN = """\
for _ in {{1..{attempts}}}; do
  PYTHONPATH="$PWD:$PWD/{code}" {main} {joins}
  status=$?
  case $status in {passing}) sleep 30 ;; *) break ;; esac
done
exit $status
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument("--nodes", type=positive, default=1, metavar="N")
  parser.add_argument("--accelerators", metavar="TYPE:N", help="for each node, such as H100:8")
  parser.add_argument("--infra", help="such as kubernetes or aws (default: the cheapest)")
  parser.add_argument("--spot", action="store_true")
  parser.add_argument(
    "--task", type=Path, metavar="X.yaml", help="your own SkyPilot fields, such as volumes"
  )


def _own_fields(path: Path | None) -> dict[str, Any]:
  import yaml

  try:
    fields = yaml.safe_load(path.read_bytes()) if path else {}
  except (OSError, yaml.YAMLError) as error:
    raise Error(f"Cannot read {path} ({error}). Give a SkyPilot task file.") from None
  if not isinstance(fields, dict) or fields.keys() & {"workdir", "setup", "run"}:
    raise Error(f"{path} must be a SkyPilot task without workdir, setup and run, which plmx fills.")
  return fields


def _with_fast_network(resources: dict[str, Any]) -> dict[str, Any]:
  """`best` alone would rule out each cloud and cluster where SkyPilot cannot set that up."""
  if "network_tier" in resources:
    return resources
  has_choices = not isinstance(resources.get("accelerators", ""), str)
  if has_choices or resources.keys() & {"ordered", "any_of", "image_id"}:
    log.warn(
      "--task chooses the machines or their image, so plmx asks for no fast network. For that, add "
      "`network_tier: best` to its resources."
    )
    return resources
  return resources | {"ordered": [{"network_tier": "best"}, {"network_tier": "standard"}]}


def start(job: Job, arguments: argparse.Namespace) -> LaunchPlan:
  import yaml

  own = _own_fields(arguments.task)
  volumes, mounts = list(own.get("volumes") or ()), list(own.get("file_mounts") or ())
  if not storage.is_remote(job.workdir) and not is_below(job.workdir, volumes):
    raise Error(
      f"--workdir is {job.workdir}, which would be lost with the machines. Give gs://..., or a "
      "folder on one of the volumes in --task."
    )
  job.check(lambda place: is_below(place, volumes + mounts), has_our_files=False)
  code, name = bundle.collect(job.experiment, "cuda", job.modules()), name_of(job.workdir)
  stage = files.cache_folder("launches") / f"{name}-{code.fingerprint}"
  flags = {
    "accelerators": arguments.accelerators,
    "infra": arguments.infra,
    "use_spot": arguments.spot,
  }
  resources = {"job_recovery": {"max_restarts_on_errors": 2}, **(own.get("resources") or {})}
  resources |= {key: value for key, value in flags.items() if value}
  nodes = own.get("num_nodes", arguments.nodes)
  if resources.get("use_spot"):
    job = job.on_spot_machines()
  main = shlex.join([".venv/bin/python", *job.arguments(code.experiment)])
  task = {
    "num_nodes": nodes,
    **own,
    "name": name,
    "resources": resources if nodes == 1 else _with_fast_network(resources),
    "workdir": str(stage),
    "setup": " && ".join(bundle.install_commands()),
    "run": _RUN.format(
      attempts=ATTEMPTS, code=bundle.CODE, main=main, joins=_JOINS, passing=PASSING_STATUSES
    ),
  }
  launch = ["sky", "jobs", "launch", "--yes", "--detach-run", str(stage / "task.yaml")]
  text = yaml.safe_dump(task, sort_keys=False, width=1 << 20)
  return LaunchPlan([launch], stage, code, {"task.yaml": text}, streams=True)


def status(workdir: str, _: argparse.Namespace) -> LaunchPlan:
  return LaunchPlan([["sky", "jobs", "queue"]], streams=True)


def logs(workdir: str, _: argparse.Namespace) -> LaunchPlan:
  return LaunchPlan(
    [["sky", "jobs", "logs", "--no-follow", "--name", name_of(workdir)]], streams=True
  )


def stop(workdir: str, _: argparse.Namespace) -> LaunchPlan:
  return LaunchPlan([["sky", "jobs", "cancel", "--yes", "--name", name_of(workdir)]], streams=True)
