"""Orbax's checkpoints, with checksums and clear errors.

Orbax writes a checkpoint in the background, commits it, and only then deletes older ones. So the
newest one is whole at any moment. One that a kill left half deleted goes with the next save.
"""

import contextlib
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import checkpoint_managers as managers

from plmx import hosts, storage
from plmx.checkpoints import Tree, checksums, layout

_DRAFTS = (f"*{ocp.utils.TMP_DIR_SUFFIX}", ".draft-*")  # The first release wrote the second kind.


def _draft_of(place: epath.Path) -> epath.Path:
  """Where orbax writes a checkpoint until it commits it."""
  return (
    place if storage.is_remote(place) else place.parent / (place.name + ocp.utils.TMP_DIR_SUFFIX)
  )


def _barrier(*, key: str, timeout_ms: int) -> None:
  """Orbax's own, except that hosts do not meet to agree on whether a save is in progress.

  There a host whose write has failed would keep its error to itself until the others time out.
  """
  if "MultiHostValueHolder" not in key:
    ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)


def _async_options(place: epath.Path, texts: Mapping[str, str]) -> ocp.AsyncOptions:
  """Process 0 adds the `texts` and checksums once every host has written, before the commit."""

  def add() -> None:
    for name, text in texts.items():
      (_draft_of(place) / name).write_text(text)
    checksums.write(_draft_of(place))

  return ocp.AsyncOptions(
    post_finalization_callback=add,
    barrier_sync_fn=_barrier,
    # If that failed in the background, the writers would wait for their folder until a timeout.
    create_directories_asynchronously=False,
  )


@contextlib.contextmanager
def _writing(place: epath.Path) -> Iterator[None]:
  try:
    yield
  except Exception as error:  # Orbax and tensorstore have many types, the bare one among them.
    if hosts.is_leader() and not storage.is_remote(place):
      shutil.rmtree(_draft_of(place), ignore_errors=True)
    hint = "; a host may have died" if jax.process_count() > 1 else ""
    raise storage.explained(
      error,
      f"Cannot write the checkpoint {place}{hint}",
      "The one before it is whole. The storage may be full or broken. Fix that, and run the "
      "command again.",
    ) from None


def _save_now(place: epath.Path, tree: Tree) -> None:
  with ocp.StandardCheckpointer(async_options=_async_options(place, {})) as saver:
    saver.save(place, tree, force=True)


def save_tree(place: epath.Path, tree: Tree) -> None:
  """A checkpoint that belongs to no step. It is complete when this returns."""
  with _writing(place):
    _save_now(place, tree)


def try_saving(place: epath.Path) -> None:
  """Has every host write to a bucket as a checkpoint does, and leaves nothing there.

  Arrays go through tensorstore, which knows fewer kinds of credentials than gcsfs does.
  """
  by_device = NamedSharding(Mesh(np.array(jax.devices()), "devices"), PartitionSpec("devices"))
  array = jax.make_array_from_process_local_data(by_device, np.ones(jax.local_device_count()))
  try:
    _save_now(place, {"array": array})
  except Exception as error:
    raise storage.explained(
      error,
      f"Cannot write checkpoints to {place.parent}",
      "They need a user's log-in (gcloud auth application-default login), a service account's "
      "key, or a Google Cloud machine whose own account may write there. Federated and "
      "impersonated credentials do not serve.",
    ) from None
  finally:
    if hosts.is_leader():
      with storage.accessing(place):
        place.rmtree(missing_ok=True)


def restore_tree(place: epath.Path, shapes: Tree, item: str = "") -> Tree:
  """A checkpoint or its `item`, onto the shardings of the `shapes`, whatever mesh wrote it."""
  handler = ocp.StandardCheckpointHandler()
  try:
    tree = handler.restore(place / item, args=ocp.args.StandardRestore(shapes))
    return jax.block_until_ready(tree)
  except Exception as error:  # Orbax reports damage with many types.
    if hosts.is_out_of_memory(error):
      raise
    raise storage.explained(
      error,
      f"The checkpoint {place} cannot be read",
      "Restore it from a copy, or move it away to resume from the one before.",
    ) from None
  finally:
    handler.close()


class _CompleteSteps(ocp.step.NameFormat):
  """Has orbax count the same checkpoints as plmx does, so that it deletes every old one."""

  def build_name(self, step: int) -> str:
    return str(step)

  def find_step(self, base_path: epath.PathLike, step: int) -> ocp.step.Metadata:
    return ocp.step.Metadata(step, epath.Path(base_path, str(step)))

  def find_all(self, base_path: epath.PathLike) -> Iterator[ocp.step.Metadata]:
    return (self.find_step(base_path, step) for step in layout.steps_in(base_path))


class CheckpointStore:
  """A folder of checkpoints, each named after its step."""

  def __init__(self, folder: epath.Path) -> None:
    self._folder = folder
    self._saving: tuple[ocp.CheckpointManager, int] | None = None

  def path(self, step: int) -> epath.Path:
    return self._folder / str(step)

  def steps(self) -> list[int]:
    return layout.steps_in(self._folder)

  def remove_partial(self) -> None:
    """Removes what a killed run left half written."""
    if storage.is_remote(self._folder):
      begun = {name.partition("/")[0] for name in storage.names(self._folder)}
      partial = set(filter(str.isdigit, begun)) - set(map(str, self.steps()))
    else:
      partial = {path.name for pattern in _DRAFTS for path in Path(self._folder).glob(pattern)}
    for name in partial:
      # One that stays does no harm, and a network file system may still hold its files.
      with storage.accessing(self._folder), contextlib.suppress(OSError):
        (self._folder / name).rmtree()

  def set_aside(self, step: int) -> epath.Path:
    with storage.accessing(self._folder):
      return self.path(step).rename(self._folder / f"damaged-{step}-{uuid.uuid4().hex[:6]}")

  def move(self, step: int, folder: epath.Path) -> None:
    """Under its number, unless that is taken."""
    taken = layout.is_complete(folder / str(step))
    with storage.accessing(self._folder):
      folder.mkdir(exist_ok=True)
      (folder / ".folder").write_text("")  # In a bucket, only an object makes one exist.
      self.path(step).rename(folder / (f"{step}-{uuid.uuid4().hex[:6]}" if taken else str(step)))

  def save(
    self,
    step: int,
    trees: Mapping[str, Tree],
    *,
    keep_last: int,
    keep_every: int = 0,
    keep_step: int | None = None,
    texts: Mapping[str, str] | None = None,
  ) -> None:
    """Returns once the `trees` are off the devices. Each becomes a folder, and each text a file.

    Every process must call this. A manager reads its folder only once, so each save has its own.
    """
    self.wait()
    kept: list[Any] = [managers.LatestN(keep_last), managers.CustomSteps([keep_step or -1])]
    if keep_every:
      kept.append(managers.EveryNSteps(keep_every))
    options = ocp.CheckpointManagerOptions(
      preservation_policy=managers.AnyPreservationPolicy(kept),
      step_name_format=_CompleteSteps(),
      lightweight_initialize=True,  # It would read the older checkpoints, which may be damaged.
      async_options=_async_options(self.path(step), texts or {}),
      # Two stores may be saving at once, and must not meet at each other's barriers.
      multiprocessing_options=ocp.options.MultiprocessingOptions(
        barrier_sync_key_prefix=self._folder.name
      ),
    )
    items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
    with _writing(self.path(step)):
      manager = ocp.CheckpointManager(self._folder, options=options)
      manager.save(step, args=ocp.args.Composite(**items), force=True)
    self._saving = manager, step

  def is_busy(self) -> bool:
    return self._saving is not None and self._saving[0].is_saving_in_progress()

  def wait(self) -> bool:
    """Whether there was a save to wait for. Raises if it failed.

    The manager's `check_for_errors` is no shortcut. It takes the error from the manager's own
    thread, which then deletes the older checkpoints as if the new one were complete.
    """
    if self._saving is None:
      return False
    (manager, step), self._saving = self._saving, None
    with _writing(self.path(step)):
      manager.close()
    return True
