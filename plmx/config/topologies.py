"""The TPU slices and GPUs that a step can be planned for."""

import math
import re
from typing import NamedTuple

from plmx.errors import Error

_NAME = re.compile(r"(v4|v5e|v5litepod|v5p|v6e)-(\d+)")
_GPU_NAME = re.compile(r"([a-z]\d+)-(\d+)")
GPUS_IN_A_MACHINE = 8
_MOST_GPUS = 4096


class Chip(NamedTuple):
  """The maker's figures, a chip."""

  memory_gib: float  # What the compiler may use of it.
  memory_gb_per_second: float
  link_gb_per_second: float  # One way, over all its links.
  per_name: int  # v4 and v5p are named by cores, of which a chip has two.
  dimensions: int
  most: int


CHIPS = {
  "v4": Chip(30.75, 1200, 270, 2, 3, 4096),
  "v5e": Chip(15.75, 819, 180, 1, 2, 256),
  "v5p": Chip(95.0, 2765, 540, 2, 3, 4096),
  "v6e": Chip(31.25, 1640, 360, 1, 2, 256),
}


class Gpu(NamedTuple):
  """The maker's figures, a GPU."""

  kind: str  # As JAX names it.
  capability: int
  memory_gib: float
  memory_gb_per_second: float
  link_gb_per_second: float  # One way, within a machine: NVLink, or else PCIe.
  cores: int
  ghz: float
  threads_per_core: int
  shared_kib: int  # What one block may have.
  l2_mib: int


GPUS = {
  "t4": Gpu("Tesla T4", 75, 15, 320, 16, 40, 1.59, 1024, 64, 4),
  "l4": Gpu("NVIDIA L4", 89, 22, 300, 32, 58, 2.04, 1536, 99, 48),
  "a100": Gpu("NVIDIA A100-SXM4-80GB", 80, 79, 2039, 300, 108, 1.41, 2048, 163, 40),
  "h100": Gpu("NVIDIA H100 80GB HBM3", 90, 79, 3352, 450, 132, 1.98, 2048, 227, 50),
  "b200": Gpu("NVIDIA B200", 100, 178, 7672, 900, 148, 1.965, 2048, 227, 126),
}


class Topology(NamedTuple):
  generation: str
  chips: int

  @property
  def chip(self) -> Chip:
    return CHIPS[self.generation]

  @property
  def cloud_name(self) -> str:
    return f"{self.generation.replace('v5e', 'v5litepod')}-{self.chips * self.chip.per_name}"

  @property
  def shape(self) -> str:
    """As even as powers of two allow."""
    sides = [2, 2, 1][: self.chip.dimensions]
    while math.prod(sides) < self.chips:
      sides = sorted(sides)
      sides[0] *= 2
    return "x".join(map(str, sides if self.chips == 4 else sorted(sides)))


class Gpus(NamedTuple):
  chip: Gpu
  chips: int


def _slice(name: str) -> Topology | None:
  if found := _NAME.fullmatch(name):
    generation = found[1].replace("v5litepod", "v5e")
    count, rest = divmod(int(found[2]), CHIPS[generation].per_name)
    if not rest and 4 <= count <= CHIPS[generation].most and count.bit_count() == 1:
      return Topology(generation, count)
  return None


_HOW_TO_NAME_A_SLICE = (
  "Name a slice of 4, 8, 16, ... chips as Cloud TPU does: v5e-64 or v6e-64, or v4-128 or v5p-128, "
  "which count two cores a chip."
)


def parse(name: str) -> Topology:
  if topology := _slice(name):
    return topology
  raise Error(f"--topology is {name!r}. {_HOW_TO_NAME_A_SLICE}")


def parse_slice_or_gpus(name: str) -> Topology | Gpus:
  if topology := _slice(name):
    return topology
  if (found := _GPU_NAME.fullmatch(name)) and found[1] in GPUS:
    count = int(found[2])
    if 0 < count <= _MOST_GPUS and count % min(count, GPUS_IN_A_MACHINE) == 0:
      return Gpus(GPUS[found[1]], count)
  raise Error(
    f"--topology is {name!r}. {_HOW_TO_NAME_A_SLICE} Or name a GPU ({', '.join(GPUS)}) and a "
    f"count, such as h100-8: up to {GPUS_IN_A_MACHINE}, or a multiple of that up to {_MOST_GPUS:,}."
  )
