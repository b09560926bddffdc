"""Runs pure functions over streams of items: here, in a pool of processes, or on Dask."""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.synchronize import Event
from typing import Any, NamedTuple, TypeVar

import plmx
from plmx import log
from plmx.errors import Error

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
_RESUME = "Run the same command again to go on from there"
_CONNECT_SECONDS = 20
_shared: Any  # In a pool's worker: the first argument of every call.
_has_ended: Event | None = None  # There too: set once nobody waits for results.


def use_one_core() -> None:
  """The tokenizers library would otherwise start a thread for each core, in every worker."""
  os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _exit_with_parent() -> None:
  if parent := multiprocessing.parent_process():
    parent.join()
    os._exit(1)


def stop_if_unwanted() -> None:
  """A long call does this now and then, so that an error or Ctrl-C does not wait for its end."""
  if _has_ended is not None and _has_ended.is_set():
    raise CancelledError


def _start_worker(shared: Any, has_ended: Event) -> None:
  global _shared, _has_ended
  _shared, _has_ended = shared, has_ended
  use_one_core()
  signal.signal(signal.SIGINT, signal.SIG_IGN)
  threading.Thread(target=_exit_with_parent, daemon=True).start()


def _call_in_pool(function: Callable[[Any, Any], _Result], item: Any) -> _Result:
  return function(_shared, item)


def _call_on_dask(function: Callable[[Any, Any], _Result], shared: Any, item: bytes) -> _Result:
  use_one_core()
  return function(shared, pickle.loads(item))


def _on_dask_worker(version: str, shared: Any) -> Any:
  if version != plmx.__version__:
    raise Error(f"A Dask worker has plmx {plmx.__version__}, not {version}. Install the same one.")
  return shared


class _Backend(NamedTuple):
  submit: Callable[[Callable[..., Any], Any], Any]  # From a function and an item to a future.
  count_workers: Callable[[], int]


@contextlib.contextmanager
def _pool(shared: Any, workers: int) -> Iterator[_Backend]:
  context = multiprocessing.get_context("spawn")
  has_ended = context.Event()
  pool = ProcessPoolExecutor(workers, context, _start_worker, (shared, has_ended))
  try:
    yield _Backend(lambda *call: pool.submit(_call_in_pool, *call), lambda: workers)
  except BrokenProcessPool:
    raise Error(
      f"A worker process died, perhaps for lack of memory. {_RESUME}, with fewer --workers. In a "
      'script, call plmx under `if __name__ == "__main__":`.'
    ) from None
  finally:
    has_ended.set()
    pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _dask(shared: Any, scheduler: str) -> Iterator[_Backend]:
  try:
    import dask
    import distributed
  except ImportError:
    raise Error("--scheduler needs Dask: pip install 'plmx[dask]'") from None

  try:
    client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
  except (OSError, ValueError) as error:
    raise Error(
      f"No Dask scheduler answers at {scheduler} ({error}). Start one with `dask scheduler`, and "
      "give the address that it prints."
    ) from None
  try:
    threads = client.nthreads()
    log.info(f"Dask has {len(threads)} workers." if threads else "Waiting for a Dask worker.")
    # A task, not scattered data: Dask can make it again when the worker that holds it dies.
    held = client.submit(_on_dask_worker, plmx.__version__, shared, pure=False)

    def submit(function: Callable[..., Any], item: Any) -> Any:
      # As bytes, because Dask would take a tuple that starts with a function for a task.
      return client.submit(_call_on_dask, function, held, pickle.dumps(item), pure=False)

    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
      yield _Backend(submit, lambda: sum(client.nthreads().values()))
  except ImportError as error:
    raise Error(f"A Dask worker lacks a package ({error}). Install plmx on every worker.") from None
  except (distributed.KilledWorker, distributed.comm.CommClosedError, CancelledError) as error:
    raise Error(f"The Dask cluster failed ({error!r:.300}). {_RESUME}.") from None
  finally:
    client.close()


class Executor(contextlib.ExitStack):
  """Its workers start when they are first needed, and end with its `with` block."""

  def __init__(self, shared: Any, workers: int = 1, scheduler: str | None = None) -> None:
    super().__init__()
    self._shared, self._workers, self._scheduler = shared, workers, scheduler

  @property
  def local_workers(self) -> int:
    """Other processes that see this one's files."""
    return 0 if self._scheduler or self._workers == 1 else self._workers

  @functools.cached_property
  def _backend(self) -> _Backend:
    if self._scheduler:
      return self.enter_context(_dask(self._shared, self._scheduler))
    return self.enter_context(_pool(self._shared, self._workers))

  def map(
    self, function: Callable[[Any, Any], _Result], items: Iterable[tuple[_Key, Any]]
  ) -> Generator[tuple[_Key, _Result], None, None]:
    """Each key with `function(shared, item)`, in order, and with only a few items in memory."""
    items = iter(items)
    first = list(itertools.islice(items, 2))
    items = itertools.chain(first, items)
    if self._scheduler is None and (self._workers == 1 or len(first) < 2):
      yield from ((key, function(self._shared, item)) for key, item in items)
      return
    submit, count_workers = self._backend
    pending: collections.deque[tuple[_Key, Any]] = collections.deque()
    for key, item in items:
      pending.append((key, submit(function, item)))
      while len(pending) > 2 * count_workers():
        key, future = pending.popleft()
        yield key, future.result()
    while pending:
      key, future = pending.popleft()
      yield key, future.result()
