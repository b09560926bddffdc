"""What NVIDIA's assembler makes of the Triton kernels in a program. It needs no GPU."""

import collections
import re
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import triton
from google.protobuf import empty_pb2, unknown_fields
from scipy import sparse

_CALL = re.compile(r'@triton_kernel_call\w*\(.*?(?:backend_config|opaque) = "((?:[^"\\]|\\.)+)"')
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([A-Z0-9_]+)([^;]*);")
_SPILLS = ("LDL", "STL")
_PRODUCTS = ("HMMA", "HGMMA", "UTCHMMA")
_WAITS = ("SYNCS", "NANOSLEEP", "YIELD", "BRA", "NOP")


class Kernel(NamedTuple):
  name: str
  registers: int  # Of a thread; the limit is 255.
  spills_in_loops: int  # Instructions that move registers to or from memory.
  serialized: bool  # Whether the tensor cores' products have stopped running in the background.
  shared_memory_bytes: int
  tensor_core_instructions: int
  loop_instructions: list[int]


def _unescape(literal: str) -> bytes:
  """An MLIR string."""

  def byte(escape: re.Match) -> bytes:
    return bytes.fromhex(escape[1].decode()) if escape[1] else escape[2]

  return re.sub(rb"\\(?:([0-9A-F]{2})|(.))", byte, literal.encode())


def _fields(message: bytes) -> dict[int, Any]:
  """Of a protocol buffer, by number."""
  fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
  return {field.field_number: field.data for field in fields}


def _assemble(ptx: str) -> tuple[str, str]:
  """The assembler's log, and the machine code."""
  target, tools = re.findall(r"\.target (\w+)", ptx)[0], triton.knobs.nvidia
  with tempfile.TemporaryDirectory() as folder:
    source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
    source.write_text(ptx)
    assemble = [tools.ptxas.path, "--verbose", f"-arch={target}", source, "-o", binary]
    log = subprocess.check_output(assemble, text=True, stderr=subprocess.STDOUT)
    disassemble = [tools.nvdisasm.path, "--print-code", binary]
    return log, subprocess.check_output(disassemble, text=True, stderr=subprocess.DEVNULL)


def loops(code: str) -> list[list[str]]:
  """The operations of each outermost loop: a set of instructions that all lead to each other."""
  instructions: list[tuple[str, str, str]] = []
  labels: dict[str, int] = {}
  for line in code.splitlines():
    if label := re.match(r"\s*(\.L_\w+):", line):
      labels[label[1]] = len(instructions)
    instructions += _INSTRUCTION.findall(line)
  leads_to = sparse.lil_array((len(instructions) + 1,) * 2, dtype=bool)
  for number, (condition, operation, operands) in enumerate(instructions):
    if operation == "BRA":
      leads_to[number, labels[re.findall(r"\.L_\w+", operands)[0]]] = True
    is_certain = not condition and "," not in operands
    if not (operation in ("BRA", "EXIT", "RET") and is_certain):
      leads_to[number, number + 1] = True
  _, components = sparse.csgraph.connected_components(leads_to, connection="strong")
  bodies = collections.defaultdict(list)
  for component, (_, operation, _) in zip(components[:-1], instructions, strict=True):
    bodies[component].append(operation)
  return [body for body in bodies.values() if len(body) > 1 and not set(body) <= set(_WAITS)]


def describe(name: str, ptx: str, shared_memory_bytes: int) -> Kernel:
  log, code = _assemble(ptx)
  counts = collections.Counter(operation for _, operation, _ in _INSTRUCTION.findall(code))
  bodies = loops(code)
  return Kernel(
    name=name,
    registers=int(re.findall(r"Used (\d+) registers", log)[0]),
    spills_in_loops=sum(operation in _SPILLS for body in bodies for operation in body),
    serialized="are serialized" in log,
    shared_memory_bytes=shared_memory_bytes,
    tensor_core_instructions=sum(counts[operation] for operation in _PRODUCTS),
    loop_instructions=[len(body) for body in bodies],
  )


def kernels_of(lowered: jax.stages.Lowered) -> list[Kernel]:
  """Each kernel once, by name. A kernel that is specialised in two ways is listed twice."""
  found = set()
  for literal in set(_CALL.findall(lowered.as_text())):
    # The numbers are those of jaxlib's triton.proto: the call, its kernel, and that one's fields.
    kernel = _fields(_fields(_fields(zlib.decompress(_unescape(literal)))[1])[1])
    found.add((kernel[1].decode(), kernel[4].decode(), kernel.get(3, 0)))
  return [describe(*each) for each in sorted(found)]
