"""Turns a traced JAX function into ONNX operators, so that an encoder needs no code to export.

The ready-made converter, jax2onnx, was tried first. It patches JAX's functions while it traces, and
it failed on a free length. An encoder uses few primitives, and each is a few lines here.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from onnx import NodeProto, helper

from plmx.errors import Error

OPSET = 18


class Unsupported(Error):
  """The function does something that has no ONNX form here."""


def element_type(dtype: Any) -> int:
  return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Builder:
  """A graph under construction. Values go by name, and `sizes` has each free size's [1] tensor."""

  def __init__(self) -> None:
    self.nodes: list[NodeProto] = []
    self.constants: dict[str, np.ndarray] = {}
    self.sizes: dict[str, str] = {}
    self._by_content: dict[tuple, str] = {}
    self._numbers = itertools.count()

  def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
    return self.op_with_outputs(kind, 1, *inputs, **attributes)[0]

  def op_with_outputs(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
    outputs = [f"{kind}_{next(self._numbers)}" for _ in range(count)]
    self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
    return outputs

  def constant(self, value: Any, dtype: Any = np.int64) -> str:
    array = np.asarray(value, dtype)
    content = array.dtype.str, array.shape, array.tobytes()
    name = self._by_content.setdefault(content, f"constant_{len(self._by_content)}")
    self.constants[name] = array
    return name

  def cast(self, x: str, dtype: Any) -> str:
    return self.op("Cast", x, to=element_type(dtype))

  def size(self, size: Any) -> str:
    """As a [1] tensor. A size is a number, or a product of numbers and free sizes."""
    name, *rest = str(size).split("*")
    if rest:
      return self.op("Mul", self.size(name), self.size("*".join(rest)))
    if name.lstrip("-").isdigit():
      return self.constant([int(name)])
    if name not in self.sizes:
      raise Unsupported(f"the size {size}")
    return self.sizes[name]

  def shape(self, sizes: Sequence[Any]) -> str:
    if all(isinstance(size, int | np.integer) for size in sizes):
      return self.constant(sizes)
    return self.op("Concat", *map(self.size, sizes), axis=0)

  def reshape(self, x: str, before: Sequence[Any], after: Sequence[Any]) -> str:
    if list(before) == list(after):
      return x
    return self.op("Reshape", x, self.shape(after), allowzero=1)

  def transpose(self, x: str, order: Iterable[int]) -> str:
    order = [int(axis) for axis in order]
    return x if order == sorted(order) else self.op("Transpose", x, perm=order)

  def slice(self, x: str, bounds: Mapping[int, tuple[Any, Any, int]]) -> str:
    """`bounds` has the start, stop and step of some axes."""
    if not bounds:
      return x
    starts, stops, steps = map(self.shape, zip(*bounds.values(), strict=True))
    return self.op("Slice", x, starts, stops, self.constant(list(bounds)), steps)

  def take_nodes(self, outputs: Iterable[str], first: int = 0) -> list[NodeProto]:
    """Removes the nodes from number `first` on, and returns those that `outputs` depend on."""
    needed, kept = set(outputs), []
    for node in reversed(self.nodes[first:]):
      if needed.intersection(node.output):
        needed |= inputs_of([node])
        kept.append(node)
    del self.nodes[first:]
    return kept[::-1]


def inputs_of(nodes: Iterable[NodeProto]) -> set[str]:
  """With those of the graphs inside them."""
  names: set[str] = set()
  for node in nodes:
    names.update(node.input, *(inputs_of(attribute.g.node) for attribute in node.attribute))
  return names


_DIRECT = {
  **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "pow", "max", "min", "neg")},
  **{name: name.capitalize() for name in ("abs", "sign", "floor", "exp", "log", "sqrt", "erf")},
  **{name: name.capitalize() for name in ("sin", "cos", "tanh", "and", "or", "xor", "not")},
  "logistic": "Sigmoid",
  "eq": "Equal",
  "lt": "Less",
  "le": "LessOrEqual",
  "gt": "Greater",
  "ge": "GreaterOrEqual",
}
# Primitives that only wrap a function, and the parameter that holds it.
_CALLS = {
  **dict.fromkeys(("jit", "pjit", "checkpoint", "remat2"), "jaxpr"),
  **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


def _shape(variable: Any) -> tuple:
  return variable.aval.shape


def _dtype(variable: Any) -> np.dtype:
  return variable.aval.dtype


def _broadcast(g: Builder, eqn: JaxprEqn, x: str) -> str:
  before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
  sizes = dict(zip(eqn.params["broadcast_dimensions"], before, strict=True))
  if new_axes := [axis for axis in range(len(after)) if axis not in sizes]:
    x = g.op("Unsqueeze", x, g.constant(new_axes))
  grows = any(sizes.get(axis, 1) != size for axis, size in enumerate(after))
  return g.op("Expand", x, g.shape(after)) if grows else x


def _reshape(g: Builder, eqn: JaxprEqn, x: str) -> str:
  if order := eqn.params.get("dimensions"):
    return g.op("Reshape", g.transpose(x, order), g.shape(_shape(eqn.outvars[0])), allowzero=1)
  return g.reshape(x, _shape(eqn.invars[0]), _shape(eqn.outvars[0]))


def _slice(g: Builder, eqn: JaxprEqn, x: str) -> str:
  starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
  steps = eqn.params["strides"] or [1] * len(starts)
  return g.slice(x, dict(enumerate(zip(starts, stops, steps, strict=True))))


def _split(g: Builder, eqn: JaxprEqn, x: str) -> list[str]:
  bounds = itertools.pairwise([0, *itertools.accumulate(eqn.params["sizes"])])
  return [g.slice(x, {eqn.params["axis"]: (start, stop, 1)}) for start, stop in bounds]


def _unstack(g: Builder, eqn: JaxprEqn, x: str) -> list[str]:
  axis = eqn.params["axis"]
  return [g.op("Gather", x, g.constant(n), axis=axis) for n in range(len(eqn.outvars))]


def _stack(g: Builder, eqn: JaxprEqn, *parts: str) -> str:
  axis = eqn.params["axis"]
  return g.op("Concat", *(g.op("Unsqueeze", x, g.constant([axis])) for x in parts), axis=axis)


def _pad(g: Builder, eqn: JaxprEqn, x: str, value: str) -> str:
  before, after, between = zip(*eqn.params["padding_config"], strict=True)
  if any(between):
    raise Unsupported("padding between elements")
  return g.op("Pad", x, g.shape(before + after), value)


def _iota(g: Builder, eqn: JaxprEqn) -> str:
  shape, axis = _shape(eqn.outvars[0]), eqn.params["dimension"]
  line = g.op("Range", g.constant(0), g.op("Squeeze", g.size(shape[axis])), g.constant(1))
  lying = [size if n == axis else 1 for n, size in enumerate(shape)]
  line = g.reshape(g.cast(line, _dtype(eqn.outvars[0])), [shape[axis]], lying)
  return line if lying == list(shape) else g.op("Expand", line, g.shape(shape))


def _select(g: Builder, eqn: JaxprEqn, which: str, *cases: str) -> str:
  if _dtype(eqn.invars[0]) != np.bool_:
    raise Unsupported("a selection by number")
  if _dtype(eqn.outvars[0]) == np.bool_:  # onnxruntime has no Where for booleans.
    return g.op("Or", g.op("And", which, cases[1]), g.op("And", g.op("Not", which), cases[0]))
  return g.op("Where", which, cases[1], cases[0])


def _reduce(kind: str, g: Builder, eqn: JaxprEqn, x: str) -> str:
  is_boolean = _dtype(eqn.invars[0]) == np.bool_
  axes = g.constant(eqn.params["axes"])
  x = g.op(kind, g.cast(x, np.int32) if is_boolean else x, axes, keepdims=0, noop_with_empty_axes=1)
  return g.cast(x, bool) if is_boolean else x


def _argmax(g: Builder, eqn: JaxprEqn, x: str) -> str:
  return g.cast(g.op("ArgMax", x, axis=eqn.params["axes"][0], keepdims=0), _dtype(eqn.outvars[0]))


def _dot_general(g: Builder, eqn: JaxprEqn, left: str, right: str) -> str:
  """As a MatMul of [batch..., M, K] and [batch..., K, N]."""
  (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]

  def matrices(x: str, shape: tuple, batch: Sequence, summed: Sequence, is_left: bool) -> tuple:
    free = [axis for axis in range(len(shape)) if axis not in (*batch, *summed)]
    groups = [[axis] for axis in batch] + ([free, summed] if is_left else [summed, free])
    if is_left and not batch:  # MatMul takes any number of leading axes, as in a linear layer.
      groups = [*([axis] for axis in free), summed] if free else groups
    order = [axis for group in groups for axis in group]
    merged = [math.prod(shape[axis] for axis in group) for group in groups]
    return g.reshape(g.transpose(x, order), [shape[axis] for axis in order], merged), merged

  left, rows = matrices(left, _shape(eqn.invars[0]), left_batch, left_summed, True)
  right, columns = matrices(right, _shape(eqn.invars[1]), right_batch, right_summed, False)
  return g.reshape(g.op("MatMul", left, right), [*rows[:-1], columns[-1]], _shape(eqn.outvars[0]))


def _gather(g: Builder, eqn: JaxprEqn, x: str, indices: str) -> str:
  """As a GatherND, which wants the batch axes first, then the indexed ones, then the rest."""
  numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
  shape, result = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
  batch, indexed = numbers.operand_batching_dims, numbers.start_index_map
  if any(sizes[axis] != 1 for axis in indexed):
    raise Unsupported("a slice that starts at a computed place")
  rest = [axis for axis in range(len(shape)) if axis not in (*batch, *indexed)]
  x = g.slice(x, {axis: (0, sizes[axis], 1) for axis in rest if sizes[axis] != shape[axis]})
  indices = g.cast(indices, np.int64)
  if eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP:  # Otherwise a wrong index is an error.
    last = g.op("Sub", g.shape([shape[axis] for axis in indexed]), g.constant(1))
    indices = g.op("Min", g.op("Max", indices, g.constant(0)), last)
  *places, _ = _shape(eqn.invars[1])
  first = numbers.start_indices_batching_dims
  order = [*first, *(axis for axis in range(len(places)) if axis not in first)]
  x = g.transpose(x, [*batch, *indexed, *rest])
  indices = g.transpose(indices, [*order, len(places)])
  if not batch and len(indexed) == 1:  # A table's rows. Only this operator can be quantized.
    x = g.op("Gather", x, g.op("Squeeze", indices, g.constant([-1])), axis=0)
  else:
    x = g.op("GatherND", x, indices, batch_dims=len(batch))
  # Each of its axes, by where the result has it.
  outer = [axis for axis in range(len(result)) if axis not in numbers.offset_dims]
  targets = [outer[axis] for axis in order] + list(numbers.offset_dims)
  found = [places[axis] for axis in order] + [sizes[axis] for axis in rest]
  return g.transpose(g.reshape(x, found, [result[axis] for axis in targets]), np.argsort(targets))


def _integer_pow(g: Builder, eqn: JaxprEqn, x: str) -> str:
  if eqn.params["y"] > 0:
    return functools.reduce(functools.partial(g.op, "Mul"), [x] * eqn.params["y"])
  return g.op("Pow", x, g.constant(eqn.params["y"], _dtype(eqn.invars[0])))


_RULES: dict[str, Callable[..., str | list[str]]] = {
  **dict.fromkeys(("stop_gradient", "copy", "copy_p", "device_put"), lambda g, eqn, *xs: list(xs)),
  "argmax": _argmax,
  "broadcast_in_dim": _broadcast,
  "clamp": lambda g, eqn, low, x, high: g.op("Min", g.op("Max", x, low), high),
  "concatenate": lambda g, eqn, *xs: g.op("Concat", *xs, axis=eqn.params["dimension"]),
  "convert_element_type": lambda g, eqn, x: g.cast(x, _dtype(eqn.outvars[0])),
  "cumsum": lambda g, eqn, x: g.op(
    "CumSum", x, g.constant(eqn.params["axis"]), reverse=eqn.params["reverse"]
  ),
  "dim_as_value": lambda g, eqn: g.cast(
    g.op("Squeeze", g.size(eqn.params["dim"])), _dtype(eqn.outvars[0])
  ),
  "dot_general": _dot_general,
  "gather": _gather,
  "integer_pow": _integer_pow,
  "iota": _iota,
  "log1p": lambda g, eqn, x: g.op("Log", g.op("Add", x, g.constant(1, _dtype(eqn.invars[0])))),
  "ne": lambda g, eqn, x, y: g.op("Not", g.op("Equal", x, y)),
  "pad": _pad,
  "reduce_and": functools.partial(_reduce, "ReduceMin"),
  "reduce_max": functools.partial(_reduce, "ReduceMax"),
  "reduce_min": functools.partial(_reduce, "ReduceMin"),
  "reduce_or": functools.partial(_reduce, "ReduceMax"),
  "reduce_sum": functools.partial(_reduce, "ReduceSum"),
  "reshape": _reshape,
  "rsqrt": lambda g, eqn, x: g.op("Reciprocal", g.op("Sqrt", x)),
  "select_n": _select,
  "slice": _slice,
  "split": _split,
  "square": lambda g, eqn, x: g.op("Mul", x, x),
  "squeeze": lambda g, eqn, x: g.op("Squeeze", x, g.constant(eqn.params["dimensions"])),
  "stack": _stack,
  "tile": lambda g, eqn, x: g.op("Tile", x, g.shape(eqn.params["reps"])),
  "transpose": lambda g, eqn, x: g.transpose(x, eqn.params["permutation"]),
  "unstack": _unstack,
}


def convert(g: Builder, function: Any, inputs: Sequence[str]) -> list[str]:
  """Adds the nodes of a jaxpr, closed or not, and gives the names of its outputs."""
  is_closed = isinstance(function, ClosedJaxpr)
  jaxpr, constants = (function.jaxpr, function.consts) if is_closed else (function, ())
  names = dict(zip(jaxpr.invars, inputs, strict=True))
  for variable, value in zip(jaxpr.constvars, constants, strict=True):
    names[variable] = g.constant(value, _dtype(variable))

  def name_of(variable: Any) -> str:
    is_literal = isinstance(variable, Literal)
    return g.constant(variable.val, _dtype(variable)) if is_literal else names[variable]

  for eqn in jaxpr.eqns:
    primitive = eqn.primitive.name
    operands = [name_of(variable) for variable in eqn.invars]
    if primitive in _CALLS:
      results: Any = convert(g, eqn.params[_CALLS[primitive]], operands)
    elif primitive in _DIRECT:
      results = g.op(_DIRECT[primitive], *operands)
    elif primitive in _RULES:
      results = _RULES[primitive](g, eqn, *operands)
    else:
      raise Unsupported(f"JAX's {primitive}")
    names.update(zip(eqn.outvars, [results] if isinstance(results, str) else results, strict=True))
  return [name_of(variable) for variable in jaxpr.outvars]
