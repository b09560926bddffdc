"""Hashes of the user's own code, by which a run knows that it resumes with the same."""

import ast
import functools
import hashlib
import inspect
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from plmx import plugins

_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")]


def _hash(code: Any) -> str | None:
  """Without comments and layout. None if the source is not kept."""
  try:
    source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
  except (OSError, TypeError, SyntaxError):
    return None
  return hashlib.sha256(source.encode()).hexdigest()


def _is_own(code: Any) -> bool:
  module = inspect.getmodule(code)
  if module is None or module.__name__ == "__main__":
    return True
  place = getattr(module, "__file__", None)
  if place is None or module.__name__.partition(".")[0] == "plmx":
    return False
  is_installed = {"site-packages", "dist-packages"} & set(Path(place).parts)
  return not is_installed and not any(map(Path(place).is_relative_to, _LIBRARIES))


def _names(code: CodeType) -> set[str]:
  inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
  return set(code.co_names).union(*inner)


def _named_by(function: FunctionType) -> Iterator[Any]:
  names = _names(function.__code__)
  found = [function.__globals__.get(name) for name in names]
  found += [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
  for value in found:
    if isinstance(value, ModuleType) and _is_own(value):
      yield from map(vars(value).get, names)
    yield value


def _parts(value: Any) -> list[Any]:
  """What runs when `value` does."""
  if isinstance(value, functools.partial):
    return [value.func, *value.args, *value.keywords.values()]
  if isinstance(value, type):
    return [*value.__bases__, *vars(value).values()] if _is_own(value) else []
  if isinstance(value, FunctionType):
    wrapped = getattr(value, "__wrapped__", None)
    return [wrapped, *_named_by(value)] if _is_own(value) else [wrapped]
  if isinstance(value, property | functools.cached_property):
    return [value.fget if isinstance(value, property) else value.func]
  if isinstance(value, list | tuple | dict):
    return list(filter(callable, value.values() if isinstance(value, dict) else value))
  return [getattr(value, "__func__", None), getattr(value, "__wrapped__", None), type(value)]


def fingerprints(key: str, custom: Any) -> dict[str, str | None]:
  """Of the object that the setting `key` holds, and of each function and class that it reaches.

  Installed packages are left out, and so are the values of variables.
  """
  found: dict[str, list[str]] = {}
  waiting, seen = [custom], {id(custom): custom}
  while waiting:
    value = waiting.pop()
    is_code = isinstance(value, type | FunctionType) and value is not custom
    if is_code and _is_own(value) and (digest := _hash(value)):
      found.setdefault(f"{key}'s {plugins.name_of(value)}", []).append(digest)
    for part in _parts(value):
      if id(part) not in seen and not isinstance(part, ModuleType):
        seen[id(part)] = part
        waiting.append(part)
  # Lambdas can share a name.
  return {key: _hash(custom)} | {name: "".join(sorted(found[name])) for name in sorted(found)}
