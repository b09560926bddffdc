"""Divides the input files into runs, each of which one process reads from start to end."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from plmx.data.tables.records import Dropped
from plmx.data.text_files import DamagedFile, Source
from plmx.data_pipelines import blocks
from plmx.data_pipelines.blocks import Block
from plmx.data_pipelines.executors import Executor

PACKED_BYTES = 1_000_000  # Small compressed files go together until they fill about a shard.


class File(NamedTuple):
  source: Source
  read: Callable[[Source], Iterator[Block]]
  size: int
  is_packed: bool = False


class Part(NamedTuple):
  files: list[File]
  is_packed: bool = False

  @property
  def size(self) -> int:
    return sum(file.size for file in self.files)

  def blocks(
    self, executor: Executor | None = None, advance: Callable[[int], None] = lambda count: None
  ) -> Iterator[Block]:
    """The executor's workers unpack bzip2's streams. `advance` is told of the bytes read."""
    for source, read, size, _ in self.files:
      source.map_with, done = (executor or Executor(None)).map, 0
      try:
        for block in read(source):
          advance(source.position - done)
          done = source.position
          yield block
      except DamagedFile as fault:
        yield blocks.holding([Dropped("damaged_files", str(fault))])
      finally:
        source.map_with = None
      advance(size - done)


def divide(files: Iterable[File]) -> Iterator[Part]:
  for is_packed, run in itertools.groupby(files, lambda file: file.is_packed):
    if is_packed:
      yield from (Part(some, True) for some in blocks.gather(run, lambda f: f.size, PACKED_BYTES))
    else:
      yield Part(list(run))
