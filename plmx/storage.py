"""Places in a bucket: gs://BUCKET/PATH. Objects there appear whole, but never grow or move."""

import base64
import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from plmx import files, log
from plmx.errors import Error

SCHEME = "gs://"
URL = re.compile(rf"{SCHEME}[^,]*[^,\s]")  # Within a list that has commas between its names.
_BLOCK_BYTES = 1 << 22
_FETCHED = ".fetched.json"


class Digest(NamedTuple):
  """CRC-32C, because a bucket keeps that for every object."""

  size: int
  crc32c: int


def is_remote(place: Any) -> bool:
  return isinstance(place, str | os.PathLike) and os.fspath(place).startswith(SCHEME)


def digest(path: Path) -> Digest:
  import google_crc32c

  size = crc = 0
  with open(path, "rb") as file:
    while block := file.read(_BLOCK_BYTES):
      size, crc = size + len(block), google_crc32c.extend(crc, block)
  return Digest(size, crc)


@functools.cache
def _filesystem() -> Any:
  import gcsfs

  return gcsfs.GCSFileSystem(use_listings_cache=False)  # Other hosts write there too.


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[Any]:
  try:
    yield _filesystem()
  except Exception as error:  # The client, its transport and its log-in each have their own types.
    raise Error(
      f"Cannot use {url} ({type(error).__name__}: {str(error).strip()[:200]}). Check the bucket's "
      "name, and that this machine's account may read and write it."
    ) from None


def listing(url: str) -> dict[str, Digest]:
  """The objects below `url`, by their relative names. If it is an object, that has the name ''."""
  prefix = url.removeprefix(SCHEME).rstrip("/")
  with _reaching(url) as bucket:
    try:
      found = bucket.find(prefix, detail=True)
    except FileNotFoundError:
      found = {}
  return {
    name[len(prefix) + 1 :]: Digest(
      int(about["size"]), int.from_bytes(base64.b64decode(about["crc32c"]))
    )
    for name, about in found.items()
    if about["type"] == "file" and not name.endswith("/") and f"{name}/".startswith(f"{prefix}/")
  }


def read(url: str) -> bytes | None:
  """None if there is no such object."""
  with _reaching(url) as bucket, contextlib.suppress(FileNotFoundError):
    return bucket.cat_file(url)
  return None


def write(url: str, content: bytes) -> None:
  with _reaching(url) as bucket:
    bucket.pipe_file(url, content)


def upload(path: Path, url: str) -> None:
  with _reaching(url) as bucket:
    bucket.put_file(str(path), url)


def remove(url: str) -> None:
  """An object, or all below `url`."""
  for name in listing(url):
    with _reaching(url) as bucket:
      bucket.rm_file(f"{url}/{name}".rstrip("/"))


def copy(url: str, to: str) -> None:
  for name in listing(url):
    with _reaching(url) as bucket:
      bucket.cp_file(f"{url}/{name}", f"{to}/{name}")


def _download(url: str, path: Path, expected: Digest) -> None:
  path.unlink(missing_ok=True)
  with files.new_file(path) as draft:
    with _reaching(url) as bucket:
      bucket.get_file(url, str(draft))
    if digest(draft) != expected:
      raise Error(f"{url} changed or was damaged while it was being copied here. Try again.")


def mirror(url: str, objects: dict[str, Digest], folder: Path) -> None:
  """Makes `folder` hold these objects of `url` and nothing else. Unchanged ones are not fetched."""
  record = files.make_folder(folder) / _FETCHED
  fetched = files.read_object(record) if record.exists() else {}
  paths = {name: folder / (name or url.rpartition("/")[2]) for name in objects}
  for name, path in paths.items():
    if not path.resolve().is_relative_to(folder.resolve()):
      raise Error(f"{url} holds the object {name!r}, which names no file below it. Remove that.")
  for path in set(filter(Path.is_file, folder.rglob("*"))) - {record, *paths.values()}:
    path.unlink()
  for path in sorted(filter(Path.is_dir, folder.rglob("*")), reverse=True):
    with contextlib.suppress(OSError):
      path.rmdir()

  def state(name: str) -> list[int]:
    return [*objects[name], *files.stamps([paths[name]])[0][1:]]

  stale = [name for name in paths if not paths[name].exists() or fetched.get(name) != state(name)]
  if stale:
    log.info(f"Copying {sum(objects[name].size for name in stale) / 1e6:,.1f} MB from {url}.")
  for name in stale:
    _download(f"{url}/{name}".rstrip("/"), paths[name], objects[name])
    fetched[name] = state(name)
    files.write_json(record, fetched)


def cached_folder(kind: str, url: str) -> Path:
  return files.cache_folder(kind) / hashlib.sha256(url.encode()).hexdigest()[:24]


def fetch(url: str, choose: Callable[[list[str]], list[str]] = list) -> Path:
  """This host's verified copy of an object, or of those below `url` that `choose` picks."""
  import filelock

  url = url.rstrip("/")
  if not (objects := listing(url)):
    raise Error(f"There is nothing at {url}. Check the name, or copy the data there.")
  folder = cached_folder("buckets", url)
  with filelock.FileLock(folder.with_suffix(".lock")):  # A host's processes share one copy.
    mirror(url, {name: objects[name] for name in choose(list(objects))}, folder)
  return folder / url.rpartition("/")[2] if "" in objects else folder
