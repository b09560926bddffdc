"""Asynchronous orbax checkpoints. A step's folder appears only once it is complete."""

import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from plmx.errors import Error
from plmx.interop.native import CHECKPOINTS as FOLDER
from plmx.interop.native import FROZEN, steps_in
from plmx.tasks.base import Tree
from plmx.train.step import State


def saved_steps(workdir: Path) -> list[int]:
  return steps_in(workdir / FOLDER)


def _items(state: State) -> dict[str, Tree]:
  """Parameters are an item of their own, so that they can be read without the rest."""
  return {"params": state.params, "training": {"state": state._replace(params=None)}}


class Checkpoints:
  def __init__(self, workdir: Path, keep: int) -> None:
    self._workdir = workdir.resolve()
    for leftover in self._workdir.glob(f"**/*{ocp.utils.TMP_DIR_SUFFIX}*"):
      shutil.rmtree(leftover, ignore_errors=True)
    options = ocp.CheckpointManagerOptions(max_to_keep=keep)
    self._manager = ocp.CheckpointManager(self._workdir / FOLDER, options=options)

  def save(self, step: int, state: State, frozen: Tree) -> None:
    """Returns once `state` is copied off the devices; the files are written in the background."""
    if jax.tree.leaves(frozen) and not (self._workdir / FROZEN).exists():
      with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(self._workdir / FROZEN, {"params": frozen})
    items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
    self._manager.save(step, args=ocp.args.Composite(**items), force=True)

  def restore(self, step: int, state_shapes: State, frozen_shapes: Tree) -> tuple[State, Tree]:
    """Onto the shardings of the shapes, whatever mesh wrote the checkpoint."""
    items = {name: ocp.args.StandardRestore(tree) for name, tree in _items(state_shapes).items()}
    place, frozen = self._workdir / FROZEN, frozen_shapes
    try:
      if jax.tree.leaves(frozen_shapes):
        with ocp.StandardCheckpointer() as checkpointer:
          frozen = checkpointer.restore(place, {"params": frozen_shapes})["params"]
      place = self._workdir / FOLDER / str(step)
      restored: Any = self._manager.restore(step, args=ocp.args.Composite(**items))
    except (
      Exception
    ) as error:  # Orbax reports damage with many types, the bare Exception among them.
      raise Error(
        f"The checkpoint {place} cannot be read ({str(error).strip()[:200]}). Restore it from a "
        "copy, or move it away to resume from the one before."
      ) from None
    return restored["training"]["state"]._replace(params=restored["params"]), frozen

  def close(self) -> None:
    """Waits for the last save."""
    self._manager.close()
