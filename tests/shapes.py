"""Checks the shape annotations of plmx's functions whenever a test calls one.

jaxtyping's own hook would also check every other annotation, on every function. This wraps only
the functions that annotate an array, and takes NumPy's arrays and JAX's alike.
"""

import functools
import importlib.machinery
import inspect
import sys
import typing

import jaxtyping


def _shape_of(annotation):
  """What an array must be an instance of, if the annotation is an array or an optional one."""
  options = [option for option in typing.get_args(annotation) if option is not type(None)]
  if typing.get_origin(annotation) is not typing.Union and "Union" not in repr(type(annotation)):
    options = [annotation]
  arrays = [x for x in options if inspect.isclass(x) and issubclass(x, jaxtyping.AbstractArray)]
  if arrays and len(arrays) == len(options) and len({x.dim_str for x in arrays}) == 1:
    return tuple(array.dtype[typing.Any, array.dim_str] for array in arrays)
  return None


def _fail(message):
  raise TypeError(message)


def checked(function):
  shapes = {name: _shape_of(annotation) for name, annotation in function.__annotations__.items()}
  if not any(shapes.values()):
    return function
  parameters = inspect.signature(function).parameters.values()
  positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
  passed = set()

  def check(name, value):
    try:
      fits = isinstance(value, shapes[name])
    except (jaxtyping.AnnotationError, SyntaxError):  # N+1 where nothing gives N, or 2L for 2*L.
      fits = False
    if not fits:
      _fail(
        f"{function.__module__}.{function.__qualname__}: {name} is annotated as "
        f"{shapes[name][0].__name__}, but is {value.dtype}{list(value.shape)}"
      )

  @functools.wraps(function)
  def call(*args, **kwargs):
    result = function(*args, **kwargs)
    values = {**dict(zip(positional, args, strict=False)), **kwargs, "return": result}
    arrays = {name: x for name, x in values.items() if shapes.get(name) and hasattr(x, "shape")}
    seen = tuple((name, x.shape, x.dtype) for name, x in arrays.items())
    if seen not in passed:
      with jaxtyping.jaxtyped("context"):  # In which one letter has one size.
        for name in filter(arrays.__contains__, shapes):
          check(name, arrays[name])
      passed.add(seen)
    return result

  return call


def _check_members(owner, module_name):
  for name, member in list(vars(owner).items()):
    if getattr(member, "__module__", None) != module_name:
      continue
    if inspect.isfunction(member) and (wrapped := checked(member)) is not member:
      setattr(owner, name, wrapped)
    elif inspect.isclass(member) and inspect.ismodule(owner):
      _check_members(member, module_name)


class _Loader(importlib.machinery.SourceFileLoader):
  def exec_module(self, module):
    super().exec_module(module)
    _check_members(module, module.__name__)


class _Finder(importlib.machinery.PathFinder):
  @classmethod
  def find_spec(cls, name, path=None, target=None):
    spec = super().find_spec(name, path, target) if name.startswith("plmx.") else None
    if spec and spec.origin:
      spec.loader = _Loader(name, spec.origin)
    return spec


def check_from_now_on():
  """For the modules that are not imported yet."""
  sys.meta_path.insert(0, _Finder)
