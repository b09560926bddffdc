"""A TPU VM's two scripts in a real shell, with stand-ins for the programs that they call."""

import os
import subprocess
import time

import pytest

from tests.launch.conftest import AWKWARD, REMOTE, scripts_of

WORKDIR = f"gs://pail/{AWKWARD}"
# The bucket is the folder $HOME/pail. It answers unless the file $HOME/outage exists.
STAND_INS = r"""
count() { echo >> "$HOME/$1"; wc -l < "$HOME/$1"; }
gcloud() {
  if [ "$1" = compute ]; then (($(count deletions) > REFUSED_DELETIONS)); return; fi
  [ ! -e "$HOME/outage" ] || return 1
  local from=${3/#gs:\//$HOME} to=${4/#gs:\//$HOME} IFS=
  case $2 in
    cp) [ "$from" = - ] && from=/dev/stdin
      [ "$to" = code.tar.gz ] || cat "$from" > "$to" ;;
    rm) rm "$from" ;;
    ls) [[ $from = */ ]] && from+='*'
      compgen -G "${from//[\"\'\`\$]/?}" | sed "s|^$HOME|gs:/|" | grep . ;;
  esac
}
tar() { :; }
python3() { :; }
.uv/bin/uv() { (($(count installs) > FAILED_INSTALLS)) || return 2; }
# The main shell's pauses take no time, but its clock moves on.
sleep() { if [ $BASHPID = $$ ]; then SECONDS=$((SECONDS + $1)); else command sleep 0.05; fi; }

save() { mkdir -p "$RUN/checkpoints/$1" && touch "$RUN/checkpoints/$1/checksums.json"; }
train() {
  trap 'trap "" TERM; command sleep 0.3; save 9; exit 143' TERM
  touch "$HOME/training"
  for _ in {1..600}; do command sleep 0.05; done
}
# Each attempt runs the next line of $ATTEMPTS, and the last one goes on for ever.
.venv/bin/python() {
  printf '%s\n' "$@" > "$HOME/arguments"
  eval "$(head -n "$(count attempts)" <<< "$ATTEMPTS" | tail -n 1)"
}
"""
DOWN, UP = 'touch "$HOME/outage"', 'rm "$HOME/outage"'


@pytest.fixture
def vm(no_code, tmp_path, capsys):
  flags = ("--zone=z", "--topology=v4-32", "--retry_minutes=10", REMOTE[1], f"--workdir={WORKDIR}")
  return VM(scripts_of(capsys, "tpu", *flags), tmp_path)


class VM:
  def __init__(self, scripts, home):
    self.scripts, self.home, self.run = scripts, home, home / "pail" / AWKWARD
    (self.run / ".launch/logs").mkdir(parents=True)
    self.wanted = self.run / ".launch/wanted"
    self.wanted.touch()

  def start(self, script, *attempts, **env):
    env |= {"HOME": str(self.home), "RUN": str(self.run), "ATTEMPTS": "\n".join(attempts)}
    return subprocess.Popen(["bash", "-c", STAND_INS + self.scripts[script]], env=os.environ | env)

  def boot(self, *attempts, **env):
    with self.start("startup.sh", *attempts, **env) as script:
      try:
        script.wait(60)
      finally:
        script.terminate()

  def wait_for_training(self):
    deadline = time.monotonic() + 60
    while not (self.home / "training").exists():
      assert time.monotonic() < deadline
      time.sleep(0.02)

  def count(self, name):
    return len((self.home / name).read_text()) if (self.home / name).exists() else 0

  def exit_status(self):
    path = self.run / ".launch/exit-status"
    return int(path.read_text()) if path.exists() else None


@pytest.mark.parametrize(
  "attempts, tries, status",
  [
    (["exit 0"], 1, 0),
    (["exit 2"], 1, 2),
    (["exit 1"], 3, 1),
    (["exit 75"] * 9 + ["exit 0"], 10, 0),
    (["exit 134", "exit 143", "exit 137", "exit 134", "exit 0"], 5, 0),  # Another host's faults.
    ([f"{DOWN}; exit 1"] * 5 + [f"{UP}; exit 0"], 6, 0),
    ([f"save {step}; exit 1" for step in range(5)] + ["exit 0"], 6, 0),
    (["exit 75"] * 15 + ["save 1; exit 75"] * 15 + ["exit 0"], 31, 0),
  ],
)
def test_a_vm_keeps_the_slice_until_the_run_has_ended(vm, attempts, tries, status):
  vm.boot(*attempts)
  assert (vm.count("attempts"), vm.exit_status(), vm.count("deletions")) == (tries, status, 1)
  assert not vm.wanted.exists() and not list(vm.home.rglob("pwned"))
  assert WORKDIR in (vm.home / "arguments").read_text().splitlines()


def test_a_failed_install_is_no_mistake_whatever_its_status(vm):
  vm.boot("exit 75", "exit 0", FAILED_INSTALLS="6")
  assert (vm.count("installs"), vm.count("attempts"), vm.exit_status()) == (8, 2, 0)


@pytest.mark.parametrize("attempt, status", [("exit 75", 75), (f"{DOWN}; exit 75", None)])
def test_a_fault_that_does_not_pass_is_not_billed_for_ever(vm, attempt, status):
  vm.boot(attempt)
  assert 3 < vm.count("attempts") <= 21  # Ten minutes of pauses.
  assert (vm.exit_status(), vm.count("deletions")) == (status, 1)


def test_a_slice_that_was_stopped_while_provisioning_deletes_itself_untrained(vm):
  vm.wanted.unlink()
  vm.boot("exit 0", REFUSED_DELETIONS="3")
  assert (vm.count("attempts"), vm.exit_status(), vm.count("deletions")) == (0, None, 4)


def test_one_that_is_stopped_while_training_saves_first(vm):
  with vm.start("startup.sh", "train"):
    vm.wait_for_training()
    vm.wanted.unlink()
  assert (vm.run / "checkpoints/9").exists()
  assert (vm.count("attempts"), vm.exit_status(), vm.count("deletions")) == (1, None, 1)


def test_a_shutdown_signals_the_job_and_waits_for_its_save(vm):
  with vm.start("startup.sh", "train"):
    vm.wait_for_training()
    assert vm.start("shutdown.sh").wait() == 0
    assert (vm.run / "checkpoints/9").exists()
  assert vm.wanted.exists() and (vm.count("attempts"), vm.count("deletions")) == (1, 0)
  vm.boot("exit 75", "exit 75", "exit 0")  # After maintenance, the same VM comes back.
  assert vm.exit_status() == 0
