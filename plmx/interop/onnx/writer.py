"""One graph for any number of rows and any length up to a maximum, and a script that runs it."""

import collections
import functools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from flax.traverse_util import flatten_dict, unflatten_dict
from onnx import helper, numpy_helper

import plmx
from plmx import files
from plmx.checkpoints import layout, saved_model
from plmx.checkpoints.saved_model import SavedModel
from plmx.data import scripts, tagging
from plmx.errors import Error
from plmx.interop import signature
from plmx.interop.onnx import converter
from plmx.interop.onnx.converter import Unsupported, element_type
from plmx.interop.signature import ModelInputs
from plmx.models.config import EncoderConfig

Function = Callable[[Any, ModelInputs], Mapping[str, Any]]  # Of the parameters and a batch.
Examples = Mapping[str, np.ndarray]  # One token of each input, in the order of `ModelInputs`.
_SHORTEST = 32
_IR_VERSION = 8  # That of the opset. The library's own is newer than many runtimes.
_MOST_BYTES_INSIDE = 2**31 - 2**27  # A protocol buffer ends at 2 GiB, and the graph needs some.
_USE = """```sh
pip install onnxruntime 'tokenizers<1'
python run.py "A text." "Another text."
```

`model.onnx` takes `input_ids`, `attention_mask` and `token_type_ids`, each int64 of shape [batch,
length], for any batch and **any length up to {max_length}**. It gives {outputs}. `model.json` has
the labels."""
_PROMPTS = """

A text goes after one of the prompts in `model.json`. run.py takes the default one."""
_TAGS = """

For each text, run.py gives every word's tag, and the entities with their character offsets. It
needs the `tagging.py` beside it."""
_JIEBA = " To find Chinese words it also needs `pip install rjieba`."
_HAN_IMPORT = "from plmx.data.scripts import HAN"
_INT8 = """

The weights have 8 bits, and each linear layer rounds its inputs by the range of the whole batch. So
a text's outputs depend slightly on the texts beside it."""
_ENTITIES = """

It also takes `entity_mask`, which is 1 on the first token of each mention, and the float32
`entity_vectors` [batch, length, width] of those tokens. Line n of `entities/ids.txt` names row n of
`entities/vectors.npy`. For run.py, write a mention as `[[Q90|Paris]]`."""


def _outer_type(example: np.ndarray) -> Any:
  """Whole numbers come in as int64, as tokenizers give them."""
  return np.int64 if example.dtype.kind == "i" else np.float32


class _Conversion:
  def __init__(self, function: Function, params: Any, examples: Examples) -> None:
    self._examples = examples
    self._function = function
    self.weights = flatten_dict(params, sep="/")
    self.g = g = converter.Builder()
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
    def one_row(weights: list, row: ModelInputs) -> dict[str, Any]:
      params = unflatten_dict(dict(zip(self.weights, weights, strict=True)), sep="/")
      outputs = self._function(params, jax.tree.map(lambda x: x[None], row))
      # JAX would sort a plain dictionary, and the head's outputs must come first.
      return collections.OrderedDict((name, x[0]) for name, x in outputs.items())

    # Mapped over the rows, so that the model's code only ever meets a batch of a known size.
    batch: Any = [
      jax.ShapeDtypeStruct((self._rows, length, *x.shape[2:]), x.dtype)
      for x in self._examples.values()
    ]
    trace = jax.make_jaxpr(jax.vmap(one_row, in_axes=(None, 0)), return_shape=True)
    return trace(list(self.weights.values()), ModelInputs(*batch))

  def at(self, length: Any, inputs: list[str]) -> list[str]:
    """The outputs, in their order."""
    return converter.convert(self.g, self._trace(length)[0], [*self.weights, *inputs])

  def padded_to(self, length: int) -> list[str]:
    """Pads with masked zeros, and cuts them off again. A longer input fails on a negative size."""
    g = self.g
    padding = g.op("Sub", g.size(length), g.sizes["L"])
    padded = []
    for name, x in zip(self.inputs, self._examples.values(), strict=True):
      shape = g.op("Concat", g.sizes["B"], padding, *map(g.size, x.shape[2:]), axis=0)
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


def _to_onnx(function: Function, params: Any, examples: Examples, longest: int) -> onnx.ModelProto:
  """`function` gives float32 arrays, which become the outputs in their order."""
  conversion = _Conversion(function, params, examples)
  g = conversion.g
  try:
    results = conversion.at(conversion.free_length, conversion.inputs)
  except (Unsupported, TypeError, ValueError, jax.errors.InconclusiveDimensionOperation):
    # The code builds tables from the length, so it must be traced at known ones.
    results = conversion.in_buckets(_SHORTEST, longest)
  for name, result in zip(conversion.shapes, results, strict=True):
    g.nodes.append(helper.make_node("Identity", [result], [name]))
  nodes = g.take_nodes(conversion.shapes)
  describe = helper.make_tensor_value_info
  graph = helper.make_graph(
    nodes,
    "encoder",
    [
      describe(name, element_type(_outer_type(x)), ["batch", "length", *x.shape[2:]])
      for name, x in examples.items()
    ],
    [describe(name, element_type(np.float32), shape) for name, shape in conversion.shapes.items()],
  )
  model = helper.make_model(
    graph,
    opset_imports=[helper.make_opsetid("", converter.OPSET)],
    ir_version=_IR_VERSION,
    producer_name="plmx",
    producer_version=plmx.__version__,
  )
  used = converter.inputs_of(nodes)
  for name, array in (conversion.weights | g.constants).items():
    if name in used:
      model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
  return model


def _example_inputs(config: EncoderConfig) -> Examples:
  inputs = dict.fromkeys(ModelInputs._fields[:3], np.ones((1, 1), np.int32))
  if config.entities is None:
    return inputs
  vectors = np.zeros((1, 1, config.entities.width), np.float32)
  return inputs | {"entity_mask": np.zeros((1, 1), np.int32), "entity_vectors": vectors}


def _copy_tagging(folder: Path) -> None:
  """The script cuts words and finds entities with plmx's own code, which has one import to lose."""
  source = Path(tagging.__file__).read_text(encoding="utf-8")
  pattern = f"HAN = re.compile({scripts.HAN.pattern!a})"
  files.write_text(folder / "tagging.py", source.replace(_HAN_IMPORT, pattern))


def write(model: SavedModel, folder: Path, max_length: int) -> str:
  function = functools.partial(signature.all_outputs, model)
  try:
    graph = _to_onnx(function, model.params, _example_inputs(model.config), max_length)
  except Unsupported as error:
    raise Error(
      f"{model.source} cannot be written as ONNX, because its code uses {error}. Export it as "
      "orbax, or write your own attention function with other operations."
    ) from None
  is_large = sum(x.nbytes for x in jax.tree.leaves(model.params)) > _MOST_BYTES_INSIDE
  onnx.save(graph, folder / "model.onnx", save_as_external_data=is_large, location="model.data")
  pooling = model.pooling and model.pooling.within(model.config.max_length)
  description = saved_model.describe(model.stored_settings, model.head, pooling)
  files.write_json(folder / layout.DESCRIPTION, description | {"max_length": max_length})
  if model.head.task or model.pooling:  # Others take masks, so their special tokens can be typed.
    files.write_text(folder / "plain_tokenizer.json", model.tokenizer.literal_backend.to_str())
  shutil.copyfile(Path(__file__).with_name("script.py"), folder / "run.py")
  use = _USE.format(
    max_length=max_length, outputs=", ".join(f"`{x.name}`" for x in graph.graph.output)
  )
  if model.pooling and model.pooling.prompts:
    use += _PROMPTS
  if model.head.kind == "tagging":
    _copy_tagging(folder)
    use += _TAGS + (_JIEBA if model.head.options.get("units") == "chinese_words" else "")
  if model.config.entities:
    use += _ENTITIES
  return use


def quantize(folder: Path) -> str:
  """Rewrites the graph with 8-bit weights, and returns what the card should say of that."""
  from onnxruntime import quantization

  graph, data = onnx.load(folder / "model.onnx"), folder / "model.data"
  is_large = data.exists()
  data.unlink(missing_ok=True)
  # Or it asks for passes that onnxruntime makes anyway, as it opens a graph.
  quantization.quant_utils.add_pre_process_metadata(graph)
  quantization.quantize_dynamic(
    graph,
    folder / "model.onnx",
    op_types_to_quantize=["MatMul", "Gather"],
    per_channel=True,
    reduce_range=True,  # Without VNNI, an x86 CPU's sums of 8-bit products saturate.
    use_external_data_format=is_large,
    extra_options={"EnableSubgraph": True},
  )
  return _INT8


def reload(folder: Path) -> signature.Computed:
  session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
  names = [output.name for output in session.get_outputs()]

  def run(inputs: ModelInputs) -> Any:
    given = {name: np.asarray(x) for name, x in inputs._asdict().items() if x is not None}
    feed = {name: x.astype(_outer_type(x)) for name, x in given.items()}
    return dict(zip(names, session.run(names, feed), strict=True))

  return run
