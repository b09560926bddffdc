"""`launch tpu` against each state that Cloud TPU's API gives a queued resource."""

import json

import pytest
from etils import epath

from plmx import Error, storage
from plmx.launch.targets import tpu
from tests import support
from tests.launch.conftest import REMOTE, scripts_of

ALIVE = ["CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"]
OVER = ["SUSPENDING", "SUSPENDED", "FAILED", "DELETING"]
DELETABLE = ["ACCEPTED", "WAITING_FOR_RESOURCES", "ACTIVE", "SUSPENDED", "FAILED"]
# How each state that the service leaves by itself goes on.
THEN = {"CREATING": "ACCEPTED", "PROVISIONING": "ACTIVE", "SUSPENDING": "SUSPENDED", "DELETING": ""}


class Service:
  """A request's life is a list of states, each of which lasts for one look.

  "SUSPENDED USER" names who suspended it, and "FAILED 8" the error's code. "" is no request, and
  "ended" is an active one whose run has ended.
  """

  def __init__(self, workdir):
    self.workdir, self.wanted = workdir, epath.Path(workdir, ".launch/wanted")
    self.now, self.later, self.lives = "", [], []
    self.done, self.faults, self.looks = [], [], 0

  def call(self, command):
    if command[:2] != ["gcloud", "compute"]:
      if command[-1].endswith("wanted"):
        self.wanted.write_bytes(b"yes")
      return ""
    verb = command[4]
    if self.faults[:1] == [verb]:
      raise Error(f"{self.faults.pop(0)}: 503.")
    if verb == "list":
      return self.look()
    if verb == "create":
      assert not self.now
      self.later = self.lives.pop(0)
    else:
      assert self.now.split()[0] in DELETABLE
      self.now, self.later = "", []
    self.done.append(verb)
    return ""

  def look(self):
    self.looks += 1
    assert self.looks < 50
    self.now = self.later.pop(0) if self.later else THEN.get(self.now, self.now)
    if self.now == "ended":
      self.now = "ACTIVE"
      epath.Path(self.workdir, ".launch/exit-status").write_bytes(b"0\n")
      self.wanted.unlink()
    name, _, more = self.now.partition(" ")
    state = {"state": name, "stateInitiator": "USER" if more == "USER" else "SERVICE"}
    if more.isdigit():
      state["failedData"] = {"error": {"code": int(more), "message": "The reason."}}
    return json.dumps([{"state": state}] if name else [])


@pytest.fixture
def service(bucket, no_code, tmp_path, monkeypatch):
  service = Service(f"{bucket}/{tmp_path.name}")
  monkeypatch.setattr(tpu, "call", service.call)
  monkeypatch.setattr(tpu, "require", lambda _: None)
  monkeypatch.setattr(tpu, "POLL_SECONDS", 0)
  monkeypatch.setattr(tpu.Job, "check", lambda *_, **__: None)
  return service


def launch(capsys, service, *flags):
  where = ("--zone=z", "--topology=v5e-16", f"--workdir={service.workdir}", "--config=nezha_tiny")
  return support.command(capsys, "launch", "tpu", *flags, *where)


@pytest.mark.parametrize("state", [*ALIVE, *OVER, ""])
def test_stop_leaves_nothing_in_any_state(service, capsys, state):
  service.wanted.write_bytes(b"yes")
  service.later, service.faults = [state] * 15, ["list", "delete"]
  assert launch(capsys, service, "stop")[0] == 0
  assert not service.now and storage.read(service.wanted) is None


def test_a_stop_that_cannot_delete_says_what_is_billed(service, capsys):
  service.now, service.faults = "ACTIVE", ["delete"] * 99
  status, _, log = launch(capsys, service, "stop")
  assert status and "may still be billed" in log


@pytest.mark.parametrize("is_wanted", [True, False])
@pytest.mark.parametrize("state", [*ALIVE, *OVER])
def test_a_launch_replaces_a_request_unless_that_will_train(service, capsys, state, is_wanted):
  if is_wanted:
    service.wanted.write_bytes(b"yes")
  service.later, service.lives = [state] * 3, [["ACCEPTED"]]
  assert launch(capsys, service)[0] == 0
  assert ("create" not in service.done) == (is_wanted and state in ALIVE)
  assert storage.read(service.wanted)


@pytest.mark.parametrize("faults", [[], ["delete", "list", "create", "create"]])
def test_the_watcher_asks_again_after_preemptions_and_stock_outs(service, capsys, faults):
  service.later, service.faults = [*ALIVE, "SUSPENDING", "SUSPENDED"], list(faults)
  service.wanted.write_bytes(b"yes")
  service.lives = [["ACCEPTED", "FAILED 8"], ["PROVISIONING", "FAILED 13"], [*ALIVE, "ended"]]
  status, (result,), _ = launch(capsys, service, "--spot")
  assert (status, result["exit_status"]) == (0, 0) and not service.faults
  assert service.done == ["delete", "create"] * 3 + ["delete"]


@pytest.mark.parametrize(
  "life, words",
  [
    (["ACCEPTED", "FAILED 7"], "(The reason.)"),
    (["ACTIVE", "SUSPENDING USER", "SUSPENDED USER"], "was deleted before"),
    (["ACTIVE", "DELETING"], "was deleted before"),
  ],
)
def test_but_not_for_what_was_refused_or_given_back(service, capsys, life, words):
  service.lives = [life]
  status, _, log = launch(capsys, service, "--spot")
  assert status == 2 and words in log and service.done == ["create"]


@pytest.mark.parametrize(
  "flags, minutes",
  [((), []), (("--spot",), ["5"]), (("--spot", "--config.checkpoint_minutes=9"), ["9"])],
)
def test_spot_machines_save_sooner_unless_told_otherwise(no_code, capsys, flags, minutes):
  script = scripts_of(capsys, "tpu", "--zone=z", "--topology=v4-8", *REMOTE, *flags)["startup.sh"]
  assert [rest.split()[0] for rest in script.split("checkpoint_minutes=")[1:]] == minutes
