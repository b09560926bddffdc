"""Runs a pure function over a stream of items: here, in a pool of processes, or on Dask."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import plmx
from plmx import log
from plmx.errors import Error

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
_RESUME = "Run the same command again to go on from there"
_CONNECT_SECONDS = 20
_shared: Any  # In a pool's worker: the first argument of every call.


def use_one_core() -> None:
  """The tokenizers library would otherwise start a thread for each core, in every worker."""
  os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _exit_with_parent() -> None:
  if parent := multiprocessing.parent_process():
    parent.join()
    os._exit(1)


def _start_worker(shared: Any) -> None:
  global _shared
  _shared = shared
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


_Backend = tuple[Callable[[Any], Any], Callable[[], int]]  # Submits an item; counts the workers.


@contextlib.contextmanager
def _pool(function: Callable[..., Any], shared: Any, workers: int) -> Iterator[_Backend]:
  pool = ProcessPoolExecutor(
    workers, multiprocessing.get_context("spawn"), _start_worker, (shared,)
  )
  try:
    yield lambda item: pool.submit(_call_in_pool, function, item), lambda: workers
  except BrokenProcessPool:
    raise Error(
      f"A worker process died, perhaps for lack of memory. {_RESUME}, with fewer --workers. In a "
      'script, call plmx under `if __name__ == "__main__":`.'
    ) from None
  finally:
    pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _dask(function: Callable[..., Any], shared: Any, scheduler: str) -> Iterator[_Backend]:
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

    def submit(item: Any) -> Any:
      # As bytes, because Dask would take a tuple that starts with a function for a task.
      return client.submit(_call_on_dask, function, held, pickle.dumps(item), pure=False)

    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
      yield submit, lambda: sum(client.nthreads().values())
  except ImportError as error:
    raise Error(f"A Dask worker lacks a package ({error}). Install plmx on every worker.") from None
  except (distributed.KilledWorker, distributed.comm.CommClosedError, CancelledError) as error:
    raise Error(f"The Dask cluster failed ({error!r:.300}). {_RESUME}.") from None
  finally:
    client.close()


def run(
  function: Callable[[Any, Any], _Result],
  shared: Any,
  items: Iterable[tuple[_Key, Any]],
  *,
  workers: int = 1,
  scheduler: str | None = None,
) -> Generator[tuple[_Key, _Result], None, None]:
  """Each key with `function(shared, item)`, in order, and with only a few items in memory."""
  items = iter(items)
  first = list(itertools.islice(items, 2))
  items = itertools.chain(first, items)
  if scheduler is None and (workers == 1 or len(first) < 2):
    yield from ((key, function(shared, item)) for key, item in items)
    return
  backend = _dask(function, shared, scheduler) if scheduler else _pool(function, shared, workers)
  pending: collections.deque[tuple[_Key, Any]] = collections.deque()
  with backend as (submit, count_workers):
    for key, item in items:
      pending.append((key, submit(item)))
      while len(pending) > 2 * count_workers():
        key, future = pending.popleft()
        yield key, future.result()
    while pending:
      key, future = pending.popleft()
      yield key, future.result()
