"""The code that a launch ships: plmx as it is installed, the user's own, and pinned versions."""

import ast
import contextlib
import hashlib
import importlib
import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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


def _sources(root: Path, suffixes: tuple[str, ...]) -> dict[str, bytes]:
  found: dict[str, bytes] = {}
  for folder, inner, names in os.walk(root):
    inner[:] = [
      name
      for name in inner
      if not name.startswith(".")
      and name not in ("plmx", "build", "site-packages")
      and not Path(folder, name, "pyvenv.cfg").exists()
    ]
    paths = [Path(folder, name) for name in names if name.endswith(suffixes)]
    found |= {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    if len(found) > _MOST_FILES:
      raise Error(
        f"A launch ships the Python files below {root}, but there are over {_MOST_FILES:,}. "
        "Launch from your project's own folder."
      )
  return found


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
  """The user's code is every Python file below the current folder, and the experiment's file."""
  from plmx.config.loading import locate

  files: dict[str, bytes] = {}
  for package in _PACKAGES:
    module: Any = importlib.import_module(package)
    found = _sources(Path(module.__file__).parent, (".py", ".jsonl"))
    files |= {f"{package.replace('.', '/')}/{name}": text for name, text in found.items()}
  (path, variant), here = locate(experiment), Path.cwd()
  own = _sources(here, (".py",))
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
