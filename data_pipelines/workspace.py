"""The hidden folder beside or in an output, where finished shards wait and outlive a kill."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from plmx import files, log
from plmx.errors import Error


def store(path: Path, content: bytes) -> None:
  draft = path.with_suffix(f".{os.getpid()}.partial")  # Two equal files give equal shards.
  draft.write_bytes(content)
  draft.replace(path)


@contextlib.contextmanager
def beside(output: files.PathLike) -> Iterator[tuple[Path, Path]]:
  """Yields a folder for shards, and a draft that becomes `output` if the block succeeds."""
  files.require_empty(Path(output))
  final = Path(output).resolve()
  folder = files.make_folder(files.scratch_for(final, "shards"))
  draft, lock = folder / "draft", filelock.FileLock(folder / "lock", timeout=0)
  try:
    lock.acquire()
  except filelock.Timeout:
    raise Error(f"Another process is preparing {output}. Wait for it, or choose another.") from None
  try:
    shutil.rmtree(draft, ignore_errors=True)
    with files.writing(output):
      yield folder, files.make_folder(draft)
      files.move_into_place(draft, final)
  except BaseException:
    shutil.rmtree(draft, ignore_errors=True)
    if any(folder.glob("*.npz")):
      log.info(f"The shards finished so far are kept in {folder}, for the next run.")
    else:
      shutil.rmtree(folder, ignore_errors=True)
    raise
  else:
    shutil.rmtree(folder, ignore_errors=True)
  finally:
    lock.release()
