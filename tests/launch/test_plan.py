import os
import shutil
import subprocess
import sys

import pytest
import yaml
from etils import epath

from plmx import Error
from plmx.launch import bundle, pins
from plmx.launch.plan import LaunchPlan
from tests import support
from tests.launch.conftest import AWKWARD, REMOTE, scripts_of, tool

TPU = ("launch", "tpu", "--zone=us-west4-a", "--topology=v5e-16")
SKY = ("launch", "skypilot", "--accelerators=H100:8", "--nodes=2")
SLURM = ("launch", "slurm")


@pytest.mark.parametrize(
  "flags, words",
  [
    ((*TPU, REMOTE[0]), "built-in sample"),
    ((*SLURM,), "built-in sample"),
    ((*TPU, REMOTE[1]), "lost with the VMs"),
    ((*SKY, REMOTE[1]), "lost with the machines"),
    ((*SLURM, "--workdir=/tmp/run", "--config.data.path=corpus"), "loses with the job"),
    ((*TPU, REMOTE[0], "--config.data.path=corpus"), "will not have"),
    ((*SKY, *REMOTE, "--config.init_from=corpus"), "init_from is corpus"),
    ((*SLURM, "--config.data.path=corpus,own_masks.py"), "own_masks.py, which is not a prepared"),
    ((*TPU, *REMOTE, "--topology=v5e-12"), "--topology is 'v5e-12'"),
  ],
)
def test_a_launch_that_would_waste_money_is_refused(project, capsys, flags, words):
  status, _, log = support.command(capsys, *flags, "--config=nezha_tiny", "--dry_run")
  assert status == 2 and words in log


def test_raw_text_in_a_bucket_is_refused(project, bucket, capsys):
  epath.Path(f"{bucket}/raw/text.txt").write_bytes(b"words")
  flags = ("--config=nezha_tiny", REMOTE[0], f"--config.data.path={bucket}/raw")
  status, _, log = support.command(capsys, *TPU, *flags)
  assert status == 2 and "not a prepared corpus" in log


def test_a_dry_run_writes_nothing_and_its_script_quotes_everything(project, capsys):
  flags = ("--config=nezha_tiny", f"--workdir={AWKWARD}", "--config.data.path=corpus", "--dry_run")
  before = sorted(project.iterdir())
  _, (shown,), _ = support.command(capsys, *SLURM, *flags, f"--config.init_from={AWKWARD}")
  assert sorted(project.iterdir()) == before
  (script,), (submit,) = shown["files"].values(), shown["commands"]
  echoes = "".join(f'{name}() {{ printf "%s\\n" "$@"; }}\n' for name in ("srun", "sbatch"))
  lines = [line for line in script.splitlines() if line.lstrip().startswith(("export", "srun"))]
  program = "\n".join([echoes, submit, *lines, "wait"])
  said = subprocess.check_output(["bash", "-c", program], text=True).splitlines()
  assert {str(project / AWKWARD), f"--config.init_from={AWKWARD}"} < set(said)
  assert sorted(project.iterdir()) == before


@pytest.mark.parametrize("target", ["slurm", "skypilot"])
def test_a_passing_fault_is_tried_again_on_the_same_machines(project, no_code, capsys, target):
  (script,) = scripts_of(capsys, target, *REMOTE).values()
  script = yaml.safe_load(script)["run"] if target == "skypilot" else script
  stand_ins = f"""
    sleep() {{ :; }}; {sys.executable}() {{ :; }}
    srun() {{ echo >> tries; number=$(wc -l < tries); return ${{statuses[number - 1]:-75}}; }}
    .venv/bin/python() {{ srun; }}
  """
  for statuses, tries, end in [("75 134 0", 3, 0), ("2", 1, 2), ("1", 1, 1), ("", 20, 75)]:
    (project / "tries").write_text("")
    done = subprocess.run(["bash", "-c", f"statuses=({statuses}){stand_ins}\n{script}"])
    assert (len((project / "tries").read_text()), done.returncode) == (tries, end)


@pytest.mark.parametrize("is_repository", [True, False])
def test_what_git_ignores_stays_at_home_and_a_dry_run_lists_the_rest(project, is_repository):
  if not shutil.which("git"):
    support.missing("needs git")
  if is_repository:
    subprocess.run(["git", "init", "--quiet"], check=True)
  (project / "keys").mkdir()
  (project / ".gitignore").write_text("secret*.py\nkeys/\n")
  for name in ("secret one.py", "keys/cloud.py", "open.py"):
    (project / name).write_text("")
  code = bundle.collect("glue:mrpc", "tpu")
  shown = LaunchPlan([], bundle=code).show()
  assert shown["shipped"] == sorted(code.files) and shown["shipped_files"] == len(code.files)
  own = [name.removeprefix("code/") for name in shown["shipped"] if name.startswith("code/")]
  assert own == ["_experiment/glue.py", "open.py", "own_masks.py"]


@pytest.mark.parametrize(
  "line", ["import secret", "from kit import secret", "from . import secret", "import kit.secret"]
)
def test_a_job_that_imports_an_ignored_file_is_refused(project, capsys, line):
  tool("git")
  (project / "kit").mkdir()
  (project / ".gitignore").write_text("secret.py\n")
  for name, text in {"secret.py": "", "kit/secret.py": "", "kit/masks.py": line}.items():
    (project / name).write_text(text)
  assert "code/kit/masks.py" in bundle.collect("bert_tiny", "tpu").files  # This job needs neither.
  (project / "mine.py").write_text("from kit.masks import *")
  with pytest.raises(Error, match="secret.py would not be shipped"):
    bundle.collect("mine.py", "tpu")
  flags = "--config=bert_tiny", "--config.data.masking=kit.masks:choose", "--dry_run"
  status, _, said = support.command(capsys, *TPU, *REMOTE, *flags)
  assert status == 2 and "secret.py would not be shipped" in said


def test_too_many_files_are_refused_before_all_are_found(project, monkeypatch):
  for number in range(20):
    (project / f"{number}").mkdir()
    (project / f"{number}/code.py").write_text("")
  visited = []

  def walk(root, walk=os.walk):
    for entry in walk(root):
      if root == project:
        visited.append(entry)
      yield entry

  monkeypatch.setattr(bundle, "_MOST_FILES", 3)
  monkeypatch.setattr(os, "walk", walk)
  with pytest.raises(Error, match="there are over 3"):
    bundle.collect("bert_tiny", "tpu")
  assert 0 < len(visited) < 10


def test_a_gpu_launch_installs_the_kernels_and_frees_pins_that_they_rule_out(project, monkeypatch):
  def pinned():
    files = bundle.collect("glue:mrpc", "cuda").files
    needed = files[bundle.REQUIREMENTS].decode().split()
    assert {"jax[cuda12]<0.12", "jax-triton<0.5,>=0.3.1", "triton<3.10,>=3.7"} < set(needed)
    return {line.partition("==")[0] for line in files[bundle.PINS].decode().split()}

  here = bundle.installed()
  monkeypatch.setattr(bundle, "installed", lambda: here | {"jax": "0.11.2"})
  assert {"jax", "jaxlib", "flax", "numpy"} < pinned()
  monkeypatch.setattr(bundle, "installed", lambda: here | {"jax": "0.12.2"})
  assert {"jax", "jaxlib", "flax", "numpy"} & pinned() == {"numpy"}


def test_the_bundle_runs_by_itself_and_pins_what_is_installed(project, tmp_path, capsys):
  code = bundle.collect("glue:mrpc", "tpu")
  for name, content in code.files.items():
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content)
  script = (
    f"import own_masks, plmx.launch; plmx.get_config({code.experiment!r}); print(plmx.launch)"
  )
  env = os.environ | {"PYTHONPATH": f"{tmp_path}:{tmp_path}/code"}
  said = subprocess.check_output([sys.executable, "-Pc", script], cwd=tmp_path, env=env, text=True)
  assert f"{tmp_path}/plmx/launch" in said
  needed = code.files[bundle.REQUIREMENTS].decode().lower().split()
  names = {line.partition(">")[0] for line in needed}
  assert {"jax[tpu]", "pyyaml", "rjieba"} < names and "pytest" not in names
  assert pins.main(tmp_path / bundle.PINS) == 0
  (tmp_path / bundle.PINS).write_text("jax==0.1\n")
  assert pins.main(tmp_path / bundle.PINS) == 2 and "jax changed" in capsys.readouterr().err
