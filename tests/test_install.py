"""The notebooks' install cell on Colab's runtimes, and the README's command on a TPU VM."""

import configparser
import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys
import types
from unittest import mock

import pytest
from packaging.requirements import Requirement

from tests import support
from tests.launch.conftest import tool
from tests.tour import code_blocks

# From the lists in googlecolab/backend-info: those of August 2026, and a later one for GPUs.
CPU = {"numpy": "2.1.3", "jax": "0.7.2", "jaxlib": "0.7.2", "orbax-checkpoint": "0.12.4"}
RUNTIMES = {
  "cpu": CPU,
  "tpu": CPU | {"libtpu": "0.0.21.1"},
  "gpu": CPU | dict.fromkeys(["jax-cuda12-plugin", "jax-cuda12-pjrt"], "0.7.2"),
  "later gpu": {"numpy": "2.1.3", "flax": "0.11.2", "orbax-checkpoint": "0.12.8", "triton": "3.6.0"}
  | dict.fromkeys(["jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda13-pjrt"], "0.11.1"),
}
SETUP = configparser.ConfigParser()
SETUP.read(support.ROOT / "setup.cfg")


def install_cell(notebook):
  cells = json.loads((support.ROOT / f"notebooks/{notebook}.ipynb").read_text())["cells"]
  return "".join(next(cell["source"] for cell in cells if cell["cell_type"] == "code"))


def run_the_cell(runtime, has_gpu, pip_works=True):
  """The packages that it leaves for pip to find, what it asks for, and the kernel."""
  packages, asked, names = dict(runtime), [], {}

  def magic(_, line):
    verb, *words = shlex.split(line.format_map(names))
    for word in words:
      if verb == "uninstall":
        packages.pop(word, None)
      elif not word.startswith("--"):
        asked.append(Requirement(word))
        packages.update({"plmx": "1"} if pip_works else {})

  shell = mock.Mock(run_line_magic=magic)
  names["get_ipython"] = lambda: shell
  transformers = support.need("IPython.core.inputtransformer2").TransformerManager()
  found = [types.SimpleNamespace(name=name) for name in packages]
  with (
    mock.patch("importlib.metadata.distributions", return_value=found),
    mock.patch("importlib.metadata.version", packages.__getitem__),
    mock.patch("shutil.which", return_value=has_gpu),
    pytest.raises(SystemExit if pip_works else KeyError),
  ):
    exec(transformers.transform_cell(install_cell("quickstart")), names)
  return packages, asked, shell.kernel


def resolved(packages, extras, folder):
  """Like pip, uv keeps the versions in its output file where it can. It is not asked for libtpu."""
  lists = [SETUP["options"]["install_requires"]]
  lists += [SETUP["options.extras_require"][extra] for extra in extras]
  (folder / "wanted.txt").write_text("\n".join(lists))
  (folder / "excluded.txt").write_text("libtpu")
  (folder / "found.txt").write_text("".join(f"{n}=={v}\n" for n, v in packages.items()))
  flags = "--quiet --system-certs --no-header --no-annotate --no-python-downloads"
  flags += " --python-version=3.13 --python-platform=x86_64-manylinux_2_35"
  flags += " --excludes=excluded.txt --output-file=found.txt"
  subprocess.run([uv(), "pip", "compile", *flags.split(), "wanted.txt"], cwd=folder, check=True)
  return dict(line.split("==") for line in (folder / "found.txt").read_text().split())


def uv():
  return shutil.which("uv", path=os.path.dirname(sys.executable)) or tool("uv")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_cell_leaves_jax_with_its_own_plugin_and_restarts(runtime, tmp_path):
  packages, (asked,), kernel = run_the_cell(RUNTIMES[runtime], has_gpu="gpu" in runtime)
  kernel.do_shutdown.assert_called_once_with(restart=True)
  assert asked.url == "file:///content/plmx-source"
  after = packages | resolved(packages, asked.extras, tmp_path)
  plugins = [name for name in after if name.startswith("jax-cuda")]
  assert len(plugins) == (2 if "gpu" in runtime else 0)
  assert {after[name] for name in ("jaxlib", *plugins)} == {after["jax"]}
  assert (asked.extras == {"tpu"}) == (runtime == "tpu")


def test_the_tpu_extra_brings_the_libtpu_that_jax_was_built_for():
  assert SETUP["options.extras_require"]["tpu"] == "jax[tpu]"
  needs = map(Requirement, importlib.metadata.requires("jax"))
  (libtpu,) = (r for r in needs if r.name == "libtpu" and r.marker.evaluate({"extra": "tpu"}))
  assert RUNTIMES["tpu"]["libtpu"] not in libtpu.specifier


def test_a_failed_install_restarts_nothing_and_both_notebooks_have_the_cell():
  assert not run_the_cell(CPU, has_gpu=False, pip_works=False)[2].do_shutdown.called
  assert install_cell("quickstart") == install_cell("research")


def test_the_readme_installs_into_a_new_enough_python_on_a_tpu_vm(tmp_path):
  (command,) = code_blocks(support.ROOT / "README.md", "bash")
  env = os.environ | {"UV_PYTHON_DOWNLOADS": "never", "UV_SYSTEM_CERTS": "1"}
  env["PYENV_VERSION"] = "3.13"  # Where pyenv has one, it stands in for the download.
  if subprocess.run([uv(), "python", "find", "3.13"], env=env, capture_output=True).returncode:
    support.missing("needs Python 3.13")
  # The VM's own Python can install and run uv, but its pip refuses plmx.
  stand_ins = f"""
    python3() {{ [ "$2" = pip ] || {uv()} "${{@:3}}"; }}
    pip() {{ [ "$*" = "install .[tpu]" ] && command pip --version; }}
  """
  said = subprocess.check_output(["bash", "-c", stand_ins + command], cwd=tmp_path, env=env)
  assert f"{tmp_path}/.venv/" in said.decode() and b"(python 3.13)" in said
