"""The code that a launch ships: plmx as it is installed, the user's own, and pinned versions."""

import ast
import contextlib
import hashlib
import importlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from plmx import log
from plmx.errors import Error

CODE, REQUIREMENTS, PINS = "code", "requirements.txt", "pins.txt"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_PACKAGES = ("plmx", "plmx.experiments", "plmx.data_pipelines", "plmx.launch")
_MOST_FILES = 2000


class Bundle(NamedTuple):
  files: dict[str, bytes]  # By their path in it.
  experiment: str  # Its path in the bundle, with its variant.

  @property
  def fingerprint(self) -> str:
    return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()[:12]


def _ignored(root: Path, names: list[str]) -> set[str]:
  """Those that git ignores. A folder that is no repository may still have a .gitignore."""
  if not shutil.which("git"):
    if any(
      (folder / name).exists()
      for folder in (root, *root.parents)
      for name in (".git", ".gitignore")
    ):
      raise Error("A launch asks git which files to leave at home. Install git.")
    return set()

  def git(*words: str, given: str = "") -> subprocess.CompletedProcess:
    return subprocess.run(["git", *words], cwd=root, input=given, capture_output=True, text=True)

  with tempfile.TemporaryDirectory() as empty:
    options = []
    if not any((folder / ".git").exists() for folder in (root, *root.parents)):
      git("init", "--quiet", "--bare", empty)
      options = [f"--git-dir={empty}", "--work-tree=."]
    done = git(*options, "check-ignore", "--no-index", "--stdin", "-z", given="\0".join(names))
  if done.returncode > 1:
    raise Error(f"git cannot say which files of {root} it ignores: {done.stderr.strip()}")
  return set(done.stdout.split("\0"))


def _names(root: Path, suffixes: tuple[str, ...]) -> list[str]:
  found = []
  for folder, inner, names in os.walk(root):
    inner[:] = [
      name
      for name in inner
      if not name.startswith(".")
      and name not in ("plmx", "build", "site-packages")
      and not Path(folder, name, "pyvenv.cfg").exists()
    ]
    found += [Path(folder, n).relative_to(root).as_posix() for n in names if n.endswith(suffixes)]
  return sorted(found)


def _own_sources(root: Path) -> dict[str, bytes]:
  names = _names(root, (".py",))
  ignored = _ignored(root, names)
  kept = [name for name in names if name not in ignored]
  if len(kept) > _MOST_FILES:
    raise Error(
      f"A launch ships the Python files below {root}, but there are over {_MOST_FILES:,}. "
      "Launch from your project's own folder."
    )
  own = {name: (root / name).read_bytes() for name in kept}
  at_home = {Path(name).parts[0].removesuffix(".py") for name in ignored if name}
  shipped = {Path(name).parts[0].removesuffix(".py") for name in kept}
  for module in sorted(_imported(list(own.values())) & (at_home - shipped)):
    log.warn(f"Your code imports {module}, which git ignores, so it is not shipped.")
  return own


def _package_sources(root: Path) -> dict[str, bytes]:
  """In a checkout, the user may keep ignored files among plmx's own."""
  names = _names(root, (".py", ".jsonl"))
  ignored = _ignored(root, names) if (root.parent / "setup.cfg").exists() else set()
  return {name: (root / name).read_bytes() for name in names if name not in ignored}


def _imported(sources: list[bytes]) -> set[str]:
  """The top-level modules."""
  modules = set()
  for source in sources:
    with contextlib.suppress(SyntaxError, ValueError):
      for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
          modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
          modules.add(node.module)
  return {module.partition(".")[0] for module in modules}


def installed() -> dict[str, str]:
  """Without suffixes such as +cpu, which no index has."""
  found = {d.name: d.version for d in importlib.metadata.distributions() if d.name != "plmx"}
  return {name: found[name].partition("+")[0] for name in sorted(filter(None, found))}


def _declared(extra: str) -> list[Requirement]:
  """What plmx needs with that extra."""
  try:
    lines = importlib.metadata.requires("plmx") or []
  except importlib.metadata.PackageNotFoundError:
    raise Error("A launch pins plmx's dependencies, so install plmx first: pip install .") from None
  needed = [
    r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate({"extra": extra})
  ]
  for requirement in needed:
    requirement.marker = None
  return needed


def _requirements(own: list[bytes], extra: str) -> list[str]:
  homes = importlib.metadata.packages_distributions()
  theirs = {name for module in _imported(own) for name in homes.get(module, ())} - {"plmx"}
  return [*map(str, _declared(extra)), *sorted(theirs)]


def _pins(extra: str) -> dict[str, str]:
  """The versions installed here, but for those that the extra rules out and those tied to them."""
  versions = installed()
  names: dict[str, str] = {canonicalize_name(name): name for name in versions}
  loose = {
    name
    for requirement in _declared(extra)
    if (name := canonicalize_name(requirement.name)) in names
    and not requirement.specifier.contains(versions[names[name]], prereleases=True)
  }

  def is_tied(name: str) -> bool:
    needs = map(Requirement, importlib.metadata.requires(names[name]) or [])
    is_part_of_jax = "jax" in loose and name.startswith(("jaxlib", "jax-cuda"))
    return is_part_of_jax or any(canonicalize_name(need.name) in loose for need in needs)

  tied = set(filter(is_tied, names)) if loose else set()
  return {name: versions[name] for key, name in names.items() if key not in loose | tied}


def collect(experiment: str, extra: str) -> Bundle:
  """The user's code is the experiment, and the Python files below here that git does not ignore."""
  from plmx.config.loading import locate

  files: dict[str, bytes] = {}
  for package in _PACKAGES:
    module: Any = importlib.import_module(package)
    found = _package_sources(Path(module.__file__).parent)
    files |= {f"{package.replace('.', '/')}/{name}": text for name, text in found.items()}
  (path, variant), here = locate(experiment), Path.cwd()
  own = _own_sources(here)
  if (here / "plmx/__init__.py").exists():  # plmx's checkout, whose tests need PyTorch and more.
    own = {name: text for name, text in own.items() if "/" not in name}
  own[name := f"_experiment/{path.name}"] = path.read_bytes()
  files |= {f"{CODE}/{name}": text for name, text in own.items()}
  files[REQUIREMENTS] = "\n".join([*_requirements(list(own.values()), extra), ""]).encode()
  files[PINS] = "".join(f"{name}=={number}\n" for name, number in _pins(extra).items()).encode()
  return Bundle(files, f"{CODE}/{name}" + f":{variant}" * bool(variant))


def install_commands() -> list[str]:
  """Shell lines that make `.venv` in the bundle's folder."""
  return [
    "python3 -m pip install --quiet --upgrade --target .uv uv",
    f".uv/bin/uv venv --quiet --allow-existing --python {PYTHON} .venv",
    f".uv/bin/uv pip install --quiet --python .venv -r {REQUIREMENTS} -c {PINS}",
  ]
