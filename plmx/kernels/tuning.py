"""How a GPU attention kernel is cut up and launched."""

import itertools
from typing import NamedTuple


class Tuning(NamedTuple):
  tile: int = 64
  warps: int = 4
  stages: int = 2
  backward: int = 2  # Loops of the Pallas kernel. With one, gradients add up in any order.

  @property
  def name(self) -> str:
    return "-".join(map(str, self))


_SHAPES = ((64, 4, 2), (64, 4, 1), (64, 4, 3), (64, 8, 2), (128, 8, 2), (32, 2, 3))
_ALL = [Tuning(*shape, backward) for backward, shape in itertools.product((2, 1), _SHAPES)]
TUNINGS = {tuning.name: tuning for tuning in _ALL}
DEFAULT = Tuning()
