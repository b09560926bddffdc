"""Finds the largest micro-batch that fits in a device's memory."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax

from plmx.tasks.base import Tree

_USABLE = 0.92  # The allocator cannot hand out every last byte.


def bytes_on_one_device(tree: Tree) -> int:
  def one(leaf: Any) -> int:
    shape = leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape
    return math.prod(shape) * leaf.dtype.itemsize

  return sum(map(one, jax.tree.leaves(tree)))


def bytes_needed(compiled: jax.stages.Compiled) -> int:
  """On one device, by the compiler's own count."""
  memory: Any = compiled.memory_analysis()
  held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
  # TPUs count scratch space only in the peak.
  return max(held + memory.temp_size_in_bytes, memory.peak_memory_in_bytes)


def bytes_refused(message: str) -> int:
  """What a TPU's compiler says that a step would have needed, or 0."""
  found = re.search(r"(?:Used |\()([\d.]+)G(?: of|\) exceeds)", message)
  return int(float(found[1]) * 2**30) if found else 0


def largest_that_fits(
  rows: int,
  limit: int,
  fixed: int,
  per_row: float,
  measure: Callable[[int], int],
  climbs: bool = True,
) -> int | None:
  """The largest divisor of `rows` whose `measure` is within `limit`, or None if there is none.

  Measuring means compiling, which can take a minute. So the estimate fixed + size * per_row picks
  each size to try, and each measurement corrects the estimate. Unless it `climbs`, the first size
  that fits will do.
  """
  usable = limit * _USABLE
  sizes = [size for size in range(1, rows + 1) if rows % size == 0]
  best = None
  while sizes:
    likely = [size for size in sizes if fixed + size * per_row <= usable]
    if best and not likely:
      break
    size = max(likely, default=sizes[0])
    needed = measure(size)
    per_row = max(needed - fixed, 1) / size
    if needed <= usable:
      best, sizes = size, [larger for larger in sizes if larger > size and climbs]
    else:
      sizes = [smaller for smaller in sizes if smaller < size]
  return best
