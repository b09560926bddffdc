"""An ONNX graph under construction."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from plmx.errors import Error

OPSET = 18


class Unsupported(Error):
  """The function does something that has no ONNX form here."""


def element_type(dtype: Any) -> int:
  return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Builder:
  """Values are known by their names. `sizes` names the [1] tensor that holds each free size."""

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
