"""What `etils.epath` lacks for places in a bucket (gs://BUCKET/PATH).

It gives no checksums and no verified local copy. And it answers from cached listings, which miss
what other hosts have written. So plmx writes through epath, but looks and reads through this.
"""

import base64
import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from plmx import files, log
from plmx.errors import Error, TemporaryError

SCHEME = "gs://"
URL = re.compile(rf"{SCHEME}[^,]*[^,\s]")  # Within a list that has commas between its names.
Choice = Callable[[list[str]], list[str]]  # Picks among the names of objects.
_BLOCK_BYTES = 1 << 22
_REQUESTS_AT_ONCE = 16
_FETCHED = ".fetched.json"


class Digest(NamedTuple):
  """CRC-32C, because a bucket keeps that for every object."""

  size: int
  crc32c: int


def is_remote(place: object) -> bool:
  return isinstance(place, str | os.PathLike) and os.fspath(place).startswith(SCHEME)


def digest(path: Path) -> Digest:
  import google_crc32c

  size = crc = 0
  with open(path, "rb") as file:
    while block := file.read(_BLOCK_BYTES):
      size, crc = size + len(block), google_crc32c.extend(crc, block)
  return Digest(size, crc)


def configure_clients() -> None:
  """For the clients that are made from now on: plmx's own, and epath's, which orbax uses."""
  import fsspec.config

  from plmx import outages

  os.environ.setdefault("EPATH_USE_TF", "false")  # Or it takes TensorFlow's, if that is installed.
  session = fsspec.config.conf.setdefault("gcs", {}).setdefault("session_kwargs", {})
  session.setdefault("middlewares", (outages.retry,))


@functools.cache
def _filesystem() -> Any:
  import gcsfs

  return gcsfs.GCSFileSystem(use_listings_cache=False)


def explained(error: Exception, failure: str, way_out: str) -> Error:
  """`failure` with its reason. The `way_out` is for a fault that will not pass by itself."""
  from plmx import outages

  reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
  if outages.is_passing(error):
    return TemporaryError(f"{failure} ({reason}). This fault should pass. Run the command again.")
  return Error(f"{failure} ({reason}). {way_out}")


@contextlib.contextmanager
def accessing(place: files.PathLike) -> Iterator[None]:
  """Turns a failure of a disk or a bucket into a clear error."""
  if is_remote(place):
    configure_clients()
  try:
    yield
  except Error:
    raise
  except Exception as error:  # The client, its transport and its log-in each have their own types.
    way_out = "Check its name, that it has room, and that this machine's account may use it."
    raise explained(error, f"Cannot use {place}", way_out) from None


def _objects(url: files.PathLike) -> dict[str, dict[str, Any]]:
  prefix = str(url).removeprefix(SCHEME).rstrip("/")
  found = {}
  with accessing(url), contextlib.suppress(FileNotFoundError):
    found = _filesystem().find(prefix, detail=True)
  return {
    name[len(prefix) + 1 :]: about
    for name, about in found.items()
    if about["type"] == "file" and not name.endswith("/") and f"{name}/".startswith(f"{prefix}/")
  }


def names(url: files.PathLike) -> list[str]:
  """Of the objects below `url`, relative to it. If it is an object, that has the name ''."""
  return list(_objects(url))


def _stored_digest(about: dict[str, Any]) -> Digest:
  place = SCHEME + about["name"]
  if "crc32c" not in about:  # A listing leaves out those of objects under a customer's key.
    with accessing(place):
      about = _filesystem().info(place)
  if "crc32c" not in about:
    raise Error(
      f"The bucket gives no checksum for {place}. It is still being written, or needs a "
      "customer-supplied key. Copy it to a finished object without such a key."
    )
  return Digest(int(about["size"]), int.from_bytes(base64.b64decode(about["crc32c"])))


def listing(url: files.PathLike, choose: Choice = list) -> dict[str, Digest]:
  """The digests of those of the `names` that `choose` picks."""
  objects = _objects(url)
  chosen = choose(list(objects))
  with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
    return dict(zip(chosen, pool.map(_stored_digest, [objects[n] for n in chosen]), strict=True))


def warn_of_soft_delete(url: str) -> None:
  """It is on by default. An account that may not read the bucket's settings learns nothing."""
  bucket, about = url.removeprefix(SCHEME).partition("/")[0], {}
  with contextlib.suppress(Error), accessing(url):
    about = _filesystem().info(bucket)
  if seconds := int(about.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
    log.warn(
      f"{SCHEME}{bucket} has soft delete on, so every checkpoint that this run deletes is billed "
      f"for {seconds / 86400:g} days more. To turn it off: gcloud storage buckets update "
      f"{SCHEME}{bucket} --clear-soft-delete"
    )


def read(place: files.PathLike) -> bytes | None:
  """An object or a file as it is now. None if there is none."""
  with accessing(place), contextlib.suppress(FileNotFoundError, NotADirectoryError):
    return _filesystem().cat_file(str(place)) if is_remote(place) else Path(place).read_bytes()
  return None


def _download(url: str, path: Path, expected: Digest) -> None:
  path.unlink(missing_ok=True)
  with files.new_file(path) as draft:
    with accessing(url):
      _filesystem().get_file(url, str(draft))
    if digest(draft) != expected:
      raise TemporaryError(f"{url} changed or was damaged on its way here. Try again.")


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


def fetch(url: str, choose: Choice = list) -> Path:
  """This host's verified copy of an object, or of those below `url` that `choose` picks."""
  url = url.rstrip("/")
  if not (objects := listing(url, choose)):
    raise Error(f"There is nothing at {url}. Check the name, or copy the data there.")
  folder = cached_folder("buckets", url)
  with filelock.FileLock(folder.with_suffix(".lock")):  # A host's processes share one copy.
    mirror(url, objects, folder)
  return folder / url.rpartition("/")[2] if "" in objects else folder
