"""Shares out the work of turning the inputs into shards, and keeps what an earlier run finished.

A worker is handed either one shard's blocks, or compressed files to read by itself. The shards are
the same both ways, so a job can resume with any number of workers.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plmx import log
from plmx.data.tokenizers import Tokenizer
from plmx.data_pipelines import executors, progress, shards, workspace
from plmx.data_pipelines.blocks import Block
from plmx.data_pipelines.parts import Part, divide
from plmx.data_pipelines.readers import RawInputs

_MOST_WARNINGS = 20
_ENOUGH_FILES = 16  # So many workers, each with a file, outrun any that one process can feed.


class _Shard(NamedTuple):
  path: Path
  faults: list[str]
  unsaved: bytes | None = None
  is_reused: bool = False


_Job = Callable[[Tokenizer], list[_Shard]]


def _path_of(run: Sequence[Block], tokenizer: Tokenizer, folder: Path) -> Path:
  return folder / f"{shards.name_of(run, tokenizer)}.npz"


def _reuse(path: Path) -> _Shard | None:
  if not shards.is_whole(path):
    return None
  with np.load(path) as shard:
    return _Shard(path, shards.notes_of(shard)["faults"], is_reused=True)


def _build(run: Sequence[Block], path: Path, tokenizer: Tokenizer) -> list[_Shard]:
  built = shards.build(tokenizer, run)
  return [_Shard(path, built.faults, built.stored)]


def _read_and_build(part: Part, folder: Path, skip_bad: bool, tokenizer: Tokenizer) -> list[_Shard]:
  """Saves each shard itself, since there may be more than memory holds."""
  found = []
  for run in shards.group(part.blocks()):
    path = _path_of(run, tokenizer, folder)
    shard = _reuse(path) or _build(run, path, tokenizer)[0]
    found.append(shard._replace(unsaved=None))
    if shard.faults and not skip_bad:
      break
    if shard.unsaved:
      workspace.store(path, shard.unsaved)
    executors.stop_if_unwanted()
  return found


def _do(tokenizer: Tokenizer, job: _Job) -> list[_Shard]:
  return job(tokenizer)


def _is_for_one_worker(part: Part, total_bytes: int, workers: int) -> bool:
  """Not if it is so large a share of the input that the other workers would wait for it."""
  return (
    part.is_packed and workers > 0 and part.size * min(2 * workers, _ENOUGH_FILES) <= total_bytes
  )


def build_shards(
  inputs: RawInputs, tokenizer: Tokenizer, folder: Path, workers: int, scheduler: str | None
) -> list[Path]:
  """Every shard's file, in order. Those that an earlier run finished are not built again."""
  paths_by_job: list[list[Path]] = []
  warnings = reused = 0

  def take(paths: list[Path], shard: _Shard) -> None:
    nonlocal warnings, reused
    inputs.check(shard.faults)
    for fault in shard.faults[: _MOST_WARNINGS - warnings]:
      log.warn(f"Skipped: {fault}")
      warnings += 1
    if shard.unsaved:
      workspace.store(shard.path, shard.unsaved)
    paths.append(shard.path)
    reused += shard.is_reused

  def jobs() -> Iterator[tuple[tuple[list[Path], int], _Job]]:
    """Each after the list for its shards, and the bytes of input that it reads."""
    paths: list[Path]
    for part in divide(inputs.files):
      if _is_for_one_worker(part, inputs.total_bytes, executor.local_workers):
        paths_by_job.append(paths := [])
        yield (paths, part.size), functools.partial(_read_and_build, part, folder, inputs.skip_bad)
        continue
      for run in shards.group(part.blocks(executor, advance)):
        paths_by_job.append(paths := [])
        if shard := _reuse(path := _path_of(run, tokenizer, folder)):
          take(paths, shard)
        else:
          yield (paths, 0), functools.partial(_build, run, path)

  with (
    progress.showing("Tokenizing", inputs.total_bytes) as advance,
    executors.Executor(tokenizer, workers, scheduler) as executor,
  ):
    for (paths, size), built in executor.map(_do, jobs()):
      for shard in built:
        take(paths, shard)
      advance(size)
  every_path = [path for paths in paths_by_job for path in paths]
  if reused:
    log.info(f"Resumed: {reused:,} of {len(every_path):,} shards were already done.")
  return every_path
