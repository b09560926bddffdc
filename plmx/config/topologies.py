"""TPU slices, by the names that Cloud TPU gives them."""

import math
import re
from typing import NamedTuple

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


def parse(name: str) -> Topology:
  if found := _NAME.fullmatch(name):
    generation = found[1].replace("v5litepod", "v5e")
    count, rest = divmod(int(found[2]), CHIPS[generation].per_name)
    if not rest and 4 <= count <= CHIPS[generation].most and count.bit_count() == 1:
      return Topology(generation, count)
  raise Error(
    f"--topology is {name!r}. Name a slice of 4, 8, 16, ... chips as Cloud TPU does: v5e-64 or "
    "v6e-64, or v4-128 or v5p-128, which count two cores a chip."
  )
