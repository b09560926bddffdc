"""A whole ONNX model, for any number of rows and any length up to a maximum."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import onnx
from flax.traverse_util import flatten_dict, unflatten_dict
from onnx import helper, numpy_helper

import plmx
from plmx.interop.inputs import Inputs
from plmx.interop.onnx_graph.builder import OPSET, Builder, Unsupported, element_type, inputs_of
from plmx.interop.onnx_graph.primitives import convert

Function = Callable[[Any, Inputs], Mapping[str, Any]]  # Of the parameters and a batch.
Examples = Mapping[str, np.ndarray]  # One token of each input, in the order of `Inputs`.
_SHORTEST = 32
_IR_VERSION = 8  # That of the opset. The library's own is newer than many runtimes.


def outer_type(example: np.ndarray) -> Any:
  """Whole numbers come in as int64, as tokenizers give them."""
  return np.int64 if example.dtype.kind == "i" else np.float32


class _Conversion:
  def __init__(self, function: Function, params: Any, examples: Examples) -> None:
    self._examples = examples
    self.weights, self._function = flatten_dict(params, sep="/"), function
    self.g = g = Builder()
    self._rows, self.free_length = jax.export.symbolic_shape("B, L")
    self.inputs = [g.cast(name, x.dtype) for name, x in examples.items()]
    g.sizes = {n: g.op("Shape", "input_ids", start=i, end=i + 1) for i, n in enumerate("BL")}
    # The axes that follow the length are those that differ between two lengths.
    short, long = (self._trace(length)[1] for length in (5, 7))
    self.shapes = {}
    for name in short:
      pairs = zip(short[name].shape[1:], long[name].shape[1:], strict=True)
      self.shapes[name] = ["batch", *(a if a == b else "length" for a, b in pairs)]

  def _trace(self, length: Any) -> tuple[Any, dict[str, Any]]:
    def one_row(weights: list, row: Inputs) -> dict[str, Any]:
      params = unflatten_dict(dict(zip(self.weights, weights, strict=True)), sep="/")
      outputs = self._function(params, jax.tree.map(lambda x: x[None], row))
      return {name: x[0] for name, x in outputs.items()}

    # Mapped over the rows, so that the model's code only ever meets a batch of a known size.
    batch: Any = [
      jax.ShapeDtypeStruct((self._rows, length, *x.shape[2:]), x.dtype)
      for x in self._examples.values()
    ]
    trace = jax.make_jaxpr(jax.vmap(one_row, in_axes=(None, 0)), return_shape=True)
    return trace(list(self.weights.values()), Inputs(*batch))

  def at(self, length: Any, inputs: list[str]) -> list[str]:
    """The outputs, in the order of their names."""
    return convert(self.g, self._trace(length)[0], [*self.weights, *inputs])

  def padded_to(self, length: int) -> list[str]:
    """Pads with masked zeros, and cuts them off again. A longer input fails on a negative size."""
    g = self.g
    room, padded = g.op("Sub", g.size(length), g.sizes["L"]), []
    for name, x in zip(self.inputs, self._examples.values(), strict=True):
      shape = g.op("Concat", g.sizes["B"], room, *map(g.size, x.shape[2:]), axis=0)
      zeros = g.op("ConstantOfShape", shape, value=numpy_helper.from_array(np.zeros(1, x.dtype)))
      padded.append(g.op("Concat", name, zeros, axis=1))
    outputs = self.at(length, padded)
    return [
      g.slice(x, {n: (0, "L", 1) for n, size in enumerate(shape) if size == "length"})
      for x, shape in zip(outputs, self.shapes.values(), strict=True)
    ]

  def in_buckets(self, length: int, longest: int) -> list[str]:
    """Branches to the first length that fits, doubling from `length`. They share the weights."""
    if length >= longest:
      return self.padded_to(longest)
    g = self.g
    return g.op_with_outputs(
      "If",
      len(self.shapes),
      g.op("LessOrEqual", g.sizes["L"], g.size(length)),
      then_branch=self._branch(lambda: self.padded_to(length)),
      else_branch=self._branch(lambda: self.in_buckets(2 * length, longest)),
    )

  def _branch(self, build: Callable[[], list[str]]) -> onnx.GraphProto:
    first = len(self.g.nodes)
    names = [self.g.op("Identity", name) for name in build()]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    return helper.make_graph(self.g.take_nodes(names, first), f"to_{names[0]}", [], outputs)


def to_onnx(
  function: Function, params: Any, examples: Examples, longest: int, order: list[str]
) -> onnx.ModelProto:
  """`function` gives float32 arrays, which become the outputs in this `order`."""
  conversion = _Conversion(function, params, examples)
  g = conversion.g
  try:
    results = conversion.at(conversion.free_length, conversion.inputs)
  except (Unsupported, TypeError, ValueError, jax.errors.InconclusiveDimensionOperation):
    # The code builds tables from the length, so it must be traced at known ones.
    results = conversion.in_buckets(_SHORTEST, longest)
  for name, result in zip(conversion.shapes, results, strict=True):
    g.nodes.append(helper.make_node("Identity", [result], [name]))
  nodes, describe = g.take_nodes(order), helper.make_tensor_value_info
  graph = helper.make_graph(
    nodes,
    "encoder",
    [
      describe(name, element_type(outer_type(x)), ["batch", "length", *x.shape[2:]])
      for name, x in examples.items()
    ],
    [describe(name, element_type(np.float32), conversion.shapes[name]) for name in order],
  )
  model = helper.make_model(
    graph,
    opset_imports=[helper.make_opsetid("", OPSET)],
    ir_version=_IR_VERSION,
    producer_name="plmx",
    producer_version=plmx.__version__,
  )
  used = inputs_of(nodes)
  for name, array in (conversion.weights | g.constants).items():
    if name in used:
      model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
  return model
