"""What changes over the first steps of masked pretraining: the batch's size and the mask rate."""

import dataclasses

import numpy as np

from plmx.config.defaults import Config
from plmx.errors import Error


@dataclasses.dataclass(frozen=True)
class Ramps:
  """Both are counted in steps, so that a longer run begins as a shorter one does."""

  sizes: tuple[int, ...]  # Each but the last holds for an equal share of the `growth_steps`.
  growth_steps: int
  mask_rates: tuple[float, float]  # The first and the last.
  mask_steps: int

  @classmethod
  def of(cls, config: Config) -> "Ramps":
    data, shards = config.data, config.mesh.data * config.mesh.fsdp
    for value, steps in (("first_batch_size", "growth_steps"), ("first_mask_rate", "mask_steps")):
      if data[value] and not data[steps]:
        raise Error(f"data.{value} is set, but data.{steps} is 0. Say how long it takes to change.")
    # Each size is compiled anew, so there are few.
    sizes = [min(data.first_batch_size or config.batch_size, config.batch_size)]
    while sizes[-1] < config.batch_size:
      sizes.append(min(2 * sizes[-1], config.batch_size))
    if len(sizes) > 1 and sizes[0] % shards:
      raise Error(
        f"data.first_batch_size is {sizes[0]}, which {shards} devices cannot share evenly. Use a "
        f"multiple of {shards}."
      )
    rates = data.first_mask_rate or data.mask_rate, data.mask_rate
    return cls(tuple(sizes), data.growth_steps if len(sizes) > 1 else 0, rates, data.mask_steps)

  @property
  def _starts(self) -> list[int]:
    """The first step of each size."""
    return [n * self.growth_steps // max(len(self.sizes) - 1, 1) for n in range(len(self.sizes))]

  def rows_in(self, step: int) -> int:
    return self.sizes[int(np.searchsorted(self._starts, step, side="right")) - 1]

  def rows_before(self, step: int) -> int:
    steps_of_each = np.diff(np.minimum([*self._starts, step], step))
    return int(steps_of_each @ self.sizes)

  def mask_rate(self, step: int) -> float:
    first, last = self.mask_rates
    return last if step >= self.mask_steps else first + (last - first) * step / self.mask_steps
