"""Builds the next batches while the devices work."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def prefetch(
  build: Callable[[int], _Item], steps: Iterable[int], depth: int = 2
) -> Generator[_Item]:
  """`build(step)` for each step, computed up to `depth` steps early on another thread."""
  with ThreadPoolExecutor(1, thread_name_prefix="plmx-input") as pool:
    futures = (pool.submit(build, step) for step in steps)
    ahead = collections.deque(itertools.islice(futures, depth))
    while ahead:
      ahead.extend(itertools.islice(futures, 1))
      yield ahead.popleft().result()
