"""Cloud TPU VMs, as a queued resource that deletes itself when the run ends."""

import argparse
import functools
import json
import time
from typing import Any, NamedTuple

from etils import epath

from plmx import files, log, storage
from plmx.config import topologies
from plmx.config.flags import positive
from plmx.errors import Error
from plmx.launch import bundle
from plmx.launch.job import FOLDER, Job, name_of
from plmx.launch.plan import Command, LaunchPlan, call, require
from plmx.launch.targets import tpu_vm
from plmx.launch.targets.tpu_vm import EXIT, WANTED

POLL_SECONDS = 60.0
_RUNTIMES = {
  "v4": "tpu-ubuntu2204-base",
  "v5e": "v2-alpha-tpuv5-lite",
  "v5p": "v2-alpha-tpuv5",
  "v6e": "v2-alpha-tpuv6e",
}
_UNDELETABLE = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
_OVER = ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")
# INVALID_ARGUMENT, NOT_FOUND, PERMISSION_DENIED, FAILED_PRECONDITION and UNAUTHENTICATED. A lack of
# capacity has been seen as RESOURCE_EXHAUSTED and as INTERNAL.
_LASTING_CODES = (3, 5, 7, 9, 16)
_TRIES_TO_DELETE = 10


class _State(NamedTuple):
  name: str | None = None  # None if there is no such request.
  is_by_user: bool = False  # Whether a deletion suspended it, rather than the service.
  error_code: int | None = None
  error: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument("--topology", help="a slice, such as v5e-64 or v4-128")
  parser.add_argument("--slices", type=positive, default=1, metavar="N")
  parser.add_argument("--zone", required=True)
  parser.add_argument("--project", help="default: gcloud's")
  parser.add_argument(
    "--spot", action="store_true", help="rent spot VMs, and stay to rent them again if preempted"
  )
  parser.add_argument(
    "--retry_minutes",
    type=positive,
    default=120,
    metavar="N",
    help="keep the slice this long while the job fails without a new checkpoint (default: 120)",
  )
  parser.add_argument(
    "--gcloud",
    action="append",
    default=[],
    metavar="FLAG",
    help="for `queued-resources create`, such as --gcloud=--reserved",
  )


def _resource(verb: str, arguments: argparse.Namespace, *more: str) -> list[str]:
  project = [f"--project={arguments.project}"] if arguments.project else []
  command = ["gcloud", "compute", "tpus", "queued-resources", verb]
  return [*command, *more, f"--zone={arguments.zone}", *project]


def _state_command(workdir: str, arguments: argparse.Namespace) -> Command:
  only = f"--filter=name~/{name_of(workdir)}$"
  return _resource("list", arguments, only, "--format=json(state)")


def _delete_command(workdir: str, arguments: argparse.Namespace) -> Command:
  return _resource("delete", arguments, name_of(workdir), "--force", "--quiet")


def _state(workdir: str, arguments: argparse.Namespace) -> _State:
  if not (found := json.loads(call(_state_command(workdir, arguments)))):
    return _State()
  state = found[0]["state"]
  error = state.get("failedData", {}).get("error", {})
  is_by_user = state.get("stateInitiator") == "USER"
  return _State(state["state"], is_by_user, error.get("code"), error.get("message", ""))


def _is_wanted(workdir: str) -> bool:
  return storage.read(f"{workdir}/{FOLDER}/{WANTED}") is not None


def _exit_status(workdir: str) -> int | None:
  ended = storage.read(f"{workdir}/{FOLDER}/{EXIT}")
  return int(ended) if ended else None


def _remove(workdir: str, name: str) -> None:
  with storage.accessing(workdir):
    epath.Path(workdir, FOLDER, name).unlink(missing_ok=True)


def _give_back(workdir: str, arguments: argparse.Namespace) -> None:
  """Returns once the request is gone. Provisioning, which forbids deleting, can take two hours."""
  require("gcloud")
  name, failures = name_of(workdir), 0
  while True:
    try:
      while (state := _state(workdir, arguments).name) in _UNDELETABLE:
        log.info(f"{name} is {state}, so it cannot be deleted yet. Waiting.")
        failures = 0
        time.sleep(POLL_SECONDS)
      if state:
        call(_delete_command(workdir, arguments))
      else:
        log.info(f"There is no request {name} in {arguments.zone}.")
      return
    except Error as error:
      failures += 1
      if failures == _TRIES_TO_DELETE:
        raise Error(f"{error} {name} may still be billed. Run `launch tpu stop` again.") from None
      log.warn(f"{error} Trying again.")
      time.sleep(POLL_SECONDS / 4)


def _rent(workdir: str, arguments: argparse.Namespace, plan: LaunchPlan) -> dict[str, Any]:
  pack, send_code, want, create = plan.commands
  name, state = name_of(workdir), _state(workdir, arguments).name
  call(pack)
  call(send_code)  # Even for a running job, whose next slice will fetch it.
  if state and state not in _OVER and _is_wanted(workdir):
    log.info(f"{name} is already {state}, with the code of its own launch.")
  else:
    if state:
      _give_back(workdir, arguments)
    _remove(workdir, EXIT)
    call(want)
    call(create)
  return _watch(workdir, arguments, create) if arguments.spot else {"name": name}


def _watch(workdir: str, arguments: argparse.Namespace, create: Command) -> dict[str, Any]:
  """A preempted spot VM never comes back, so its request is made anew."""
  log.info("Watching for preemptions. Ctrl-C leaves the job running; this command watches again.")
  name, is_renewing = name_of(workdir), False
  while True:
    time.sleep(POLL_SECONDS)
    try:
      state = _state(workdir, arguments)
      if not _is_wanted(workdir):
        if state.name:  # Its own account may not be allowed to delete it.
          _give_back(workdir, arguments)
        return {"name": name, "exit_status": _exit_status(workdir)}
      if state.name == "FAILED" and state.error_code in _LASTING_CODES:
        problem = f"Cloud TPU refuses {name} ({state.error}). Mend that, and launch again."
        break
      is_preempted = state.name == "SUSPENDED" and (is_renewing or not state.is_by_user)
      if is_preempted or state.name == "FAILED":
        log.warn(f"{name} is {state.name} ({state.error or 'preempted'}). Asking for it again.")
        is_renewing = True
        call(_delete_command(workdir, arguments))
      elif state.name not in (None, "SUSPENDED"):
        is_renewing = is_renewing and state.name in _OVER
        continue
      elif not is_renewing:  # Renting again could go on for ever.
        problem = (
          f"{name} was deleted before its run had ended: by a person, or by its VMs, if they "
          f"could not use {workdir}. Check that their account may, and launch again."
        )
        break
      call(create)
      is_renewing = False
    except Error as error:  # A laptop's network comes and goes.
      log.warn(f"{error} Trying again.")
  raise Error(problem)


def start(job: Job, arguments: argparse.Namespace) -> LaunchPlan:
  if not storage.is_remote(job.workdir):
    raise Error(f"--workdir is {job.workdir}, which would be lost with the VMs. Give gs://...")
  job.check(lambda _: False, has_our_files=False)
  topology = topologies.parse(arguments.topology or "")
  code, name = bundle.collect(job.experiment, "tpu", job.modules()), name_of(job.workdir)
  stage = files.cache_folder("launches") / f"{name}-{code.fingerprint}"
  place = f"{job.workdir}/{FOLDER}"
  archive = f"{stage}.tar.gz"
  if arguments.spot:
    job = job.on_spot_machines()
  delete = _delete_command(job.workdir, arguments)
  scripts = {
    "startup.sh": tpu_vm.startup_script(job, code, delete, arguments.retry_minutes),
    "shutdown.sh": tpu_vm.shutdown_script(job),
  }
  nodes = [f"--node-id={name}"]
  if arguments.slices > 1:
    nodes = [f"--node-count={arguments.slices}", f"--node-prefix={name}"]
  create = _resource(
    "create",
    arguments,
    *(name, *nodes, f"--accelerator-type={topology.cloud_name}"),
    f"--runtime-version={_RUNTIMES[topology.generation]}",
    "--scopes=https://www.googleapis.com/auth/cloud-platform",
    f"--metadata-from-file=startup-script={stage}/startup.sh,shutdown-script={stage}/shutdown.sh",
    *(["--spot"] if arguments.spot else []),
    *arguments.gcloud,
  )
  commands = [
    ["tar", "-czf", archive, "-C", str(stage), "."],
    ["gcloud", "storage", "cp", archive, f"{place}/{tpu_vm.archive_name(code)}"],
    ["gcloud", "storage", "cp", str(stage / "startup.sh"), f"{place}/{WANTED}"],
    create,
  ]
  return LaunchPlan(
    commands, stage, code, scripts, functools.partial(_rent, job.workdir, arguments)
  )


def status(workdir: str, arguments: argparse.Namespace) -> LaunchPlan:
  def ask(_: LaunchPlan) -> dict[str, Any]:
    state = _state(workdir, arguments)
    if state.error:
      log.warn(f"Cloud TPU says: {state.error}")
    return {"state": state.name, "exit_status": _exit_status(workdir)}

  return LaunchPlan([_state_command(workdir, arguments)], runner=ask)


def logs(workdir: str, _: argparse.Namespace) -> LaunchPlan:
  show = ["gcloud", "storage", "cat", "--display-url", f"{workdir}/{FOLDER}/logs/*"]
  return LaunchPlan([show], streams=True)


def stop(workdir: str, arguments: argparse.Namespace) -> LaunchPlan:
  def delete(_: LaunchPlan) -> dict[str, Any]:
    try:
      _remove(workdir, WANTED)  # Then the VMs give the slice back too, should this command not.
    finally:
      _give_back(workdir, arguments)
    return {"name": name_of(workdir), "state": None}

  return LaunchPlan([_delete_command(workdir, arguments)], runner=delete)
