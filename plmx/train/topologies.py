"""TPU slices by name, as devices that can be compiled for and are not here."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

from plmx.errors import Error

_NAME = re.compile(r"(v4|v5e|v5litepod|v5p|v6e)-(\d+)")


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


class Topology(NamedTuple):
  generation: str
  count: int

  @property
  def chip(self) -> Chip:
    return CHIPS[self.generation]

  @property
  def cloud_name(self) -> str:
    return f"{self.generation.replace('v5e', 'v5litepod')}-{self.count * self.chip.per_name}"

  @property
  def shape(self) -> str:
    """As even as powers of two allow."""
    sides = [2, 2, 1][: self.chip.dimensions]
    while math.prod(sides) < self.count:
      sides = sorted(sides)
      sides[0] *= 2
    return "x".join(map(str, sides if self.count == 4 else sorted(sides)))


def parse(name: str, flag: str = "--topology") -> Topology:
  if found := _NAME.fullmatch(name):
    generation = found[1].replace("v5litepod", "v5e")
    count, rest = divmod(int(found[2]), CHIPS[generation].per_name)
    if not rest and 4 <= count <= CHIPS[generation].most and count.bit_count() == 1:
      return Topology(generation, count)
  raise Error(
    f"{flag} is {name!r}. Name a slice of 4, 8, 16, ... chips as Cloud TPU does: v5e-64 or v6e-64, "
    "or v4-128 or v5p-128, which count two cores a chip."
  )


def absent_devices(topology: Topology, slices: int) -> list[Any]:
  if importlib.util.find_spec("libtpu") is None:
    raise Error("Planning needs the TPU compiler, which runs on any x86 Linux. Install plmx[tpu].")
  # Otherwise libtpu asks a cloud's metadata server what machine this is.
  os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"}
  os.environ |= {"TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
  os.environ["TPU_ACCELERATOR_TYPE"] = topology._replace(count=4).cloud_name
  os.environ.setdefault("TPU_LOG_DIR", "disabled")
  os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # No chip is opened.
  from jax.experimental import topologies

  options: Any = {"chip_config_name": "megacore"} if topology.chip.per_name == 2 else {}
  name = f"{topology.generation}:{topology.shape}"
  return topologies.get_topology_desc(name, "tpu", num_slices=slices, **options).devices
