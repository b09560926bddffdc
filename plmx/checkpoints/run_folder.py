"""The owner of a run folder: who may write it, which step it resumes from, and its best weights."""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from etils import epath

from plmx import files, hosts, log, storage
from plmx.checkpoints import Tree, checksums, layout, run_record, store
from plmx.checkpoints.layout import BEST, CHECKPOINTS, FINISHED, FROZEN, PARAMS, TRAINING
from plmx.errors import Error, TemporaryError, suggestion

State = Any  # A named tuple with `params`.
_SCORES_FORMAT, _SCORES_VERSION = "best scores", 1
_LOGS = (layout.METRICS, layout.REPORT, layout.TENSORBOARD)
_SECONDS_TO_SHOW = 5  # A network file system may show a new file late.


class RunFolder:
  """A folder on a disk or in a bucket.

  A bucket has no appends, so the small files are kept in a `local` copy, which is sent before each
  checkpoint. Checkpoints go to the `root` directly, each host writing its own shards.
  """

  def __init__(self, place: files.PathLike) -> None:
    self.is_remote = storage.is_remote(place)
    if self.is_remote:
      self.name = str(place).rstrip("/")
      if set(self.name) & set("*?["):  # Deleting an old checkpoint could reach into other runs.
        raise Error(f"A bucket reads *, ? and [ in {place} as wildcards. Choose another --workdir.")
      self.root = epath.Path(self.name)
      self.local = storage.cached_folder("runs", self.name) / self.root.name
    else:
      self.name = str(place)
      self.local = Path(place)
      self.root = epath.Path(self.local.resolve())
    self._token = ""
    self._sent: set[files.Stamp] = set()
    self._sending = threading.Lock()

  def __str__(self) -> str:
    return self.name

  def _small_files(self) -> list[Path]:
    return [p for p in self.local.rglob("*") if p.is_file() and not p.name.startswith(".")]

  def pull(self) -> None:
    if not self.is_remote:
      return
    apart = f"{CHECKPOINTS}/", f"{BEST}/", f"{FINISHED}/", f"{FROZEN}/", "."
    objects = storage.listing(
      self.name, lambda names: [n for n in names if not n.startswith(apart)]
    )
    storage.mirror(self.name, objects, self.local)
    self._sent = set(files.stamps(self._small_files()))

  def push(self) -> None:
    """Sends what has changed. Only a log that cannot be sent is no error. Any thread may call."""
    if not self.is_remote:
      return
    # A bucket has no locks. There the newest run takes over, as it must after a preemption.
    if not self._is_ours():
      raise Error(f"Another run has taken over {self}, so this one stops. Use another --workdir.")
    with self._sending:
      names = sorted(path.relative_to(self.local) for path in self._small_files())
      logs = [name for name in names if name.parts[0] in _LOGS]
      # config.json goes first, since it marks the place as a run's.
      for name in sorted(set(names) - set(logs), key=lambda name: name != Path(layout.CONFIG)):
        self._send(name)
      for name in logs:
        try:
          self._send(name)
        except Error as error:
          log.warn(f"{name} is not up to date in {self}, but it is in {self.local}. {error}")
          if isinstance(error, TemporaryError):  # The others would each wait as long.
            break

  def _send(self, name: Path) -> None:
    with storage.accessing(self.root / name):
      (stamp,) = files.stamps([self.local / name])
      if stamp not in self._sent:
        (self.root / name).write_bytes((self.local / name).read_bytes())
        self._sent.add(stamp)

  def _is_ours(self) -> bool:
    return storage.read(self.root / layout.OWNER) == self._token.encode()

  def _claim(self, stack: contextlib.ExitStack) -> str:
    if not self.is_remote:
      lock = filelock.FileLock(files.make_folder(self.local) / layout.LOCK, blocking=False)
      try:
        stack.enter_context(lock)  # The system lifts it however this process ends.
      except filelock.Timeout:
        raise Error(
          f"{self} is in use by another run. Stop that one, or choose another --workdir."
        ) from None
    token = uuid.uuid4().hex
    with storage.accessing(self.root):
      (self.root / layout.OWNER).write_text(token)
    if self.is_remote:
      storage.warn_of_soft_delete(self.name)
    return token

  def _require_shared(self) -> None:
    deadline = time.monotonic() + _SECONDS_TO_SHOW
    while not self._is_ours():
      if time.monotonic() > deadline:
        raise Error(
          f"{self} is not the folder that process 0 sees. Give every host one --workdir on a "
          "shared file system, or in a bucket (gs://...)."
        )
      time.sleep(0.2)

  @contextlib.contextmanager
  def claimed(self) -> Iterator[None]:
    """Keeps other runs out, and checks that every host sees the same folder and can save there."""
    with contextlib.ExitStack() as stack:
      self._token = hosts.on_leader(lambda: self._claim(stack))
      hosts.on_each(self._require_shared)
      if self.is_remote:
        store.try_saving(self.root / layout.TRIAL)
      yield


def _require_finite(step: int, params: Tree) -> None:
  """A finite gradient can still overflow a weight."""
  shards = (s for x in jax.tree.leaves(params) for s in x.addressable_shards if not s.replica_id)
  if not all(hosts.gather(all(np.isfinite(shard.data).all() for shard in shards))):
    raise Error(
      f"After step {step} some weights are not finite, so they were not saved. Lower "
      "optimizer.learning_rate."
    )


def _items(state: State) -> dict[str, Tree]:
  """Parameters are an item of their own, so that they can be read without the rest."""
  return {PARAMS: state.params, TRAINING: {"state": state._replace(params=None)}}


class Checkpoints:
  """What a run resumes from. Every process calls `save`, `restore`, `check` and `close`."""

  def __init__(self, folder: RunFolder) -> None:
    self._root = folder.root
    self._frozen = folder.root / FROZEN
    self._store = store.CheckpointStore(folder.root / CHECKPOINTS)

  def steps(self) -> list[int]:
    return self._store.steps()

  def is_unsaved(self) -> bool:
    """Whether the run has yet to complete its first checkpoint, as opposed to having lost them."""
    return storage.read(self._root / layout.UNSAVED) is not None

  def mark_unsaved(self) -> None:
    """For a new run. If it has died before, the weights of that attempt go."""
    with storage.accessing(self._root):
      if self.is_unsaved():
        (self._root / BEST).rmtree(missing_ok=True)
        self._frozen.rmtree(missing_ok=True)
      else:
        (self._root / layout.UNSAVED).write_text("")

  def _mark_saved(self) -> None:
    with storage.accessing(self._root):
      (self._root / layout.UNSAVED).unlink(missing_ok=True)

  def latest_valid_step(self) -> int:
    """The step to resume from, or 0. Newer checkpoints that are damaged are set aside."""
    self._store.remove_partial()
    steps = self.steps()
    if not steps and self.is_unsaved():
      return 0
    if layout.is_complete(self._frozen) and (problem := checksums.verify(self._frozen)):
      raise Error(f"{self._frozen} is damaged: {problem}. Restore it from a copy.")
    damaged: dict[int, str] = {}
    for step in reversed(steps):
      if problem := checksums.verify(self._store.path(step)):
        damaged[step] = f"The checkpoint {self._store.path(step)} is damaged: {problem}."
        continue
      for newer, message in damaged.items():
        log.warn(f"{message} It is now {self._store.set_aside(newer)}, and step {step} is used.")
      self._mark_saved()
      return step
    if damaged:
      raise Error(
        f"{' '.join(damaged.values())} There is no whole one. Restore one from a copy, or choose "
        "another --workdir to start again."
      )
    return 0

  def finish_after(self, step: int) -> None:
    """Moves all later weights to `finished/`, the best ones too, and the result beside them."""
    finished = self._root / FINISHED
    for held in (self._store, store.CheckpointStore(self._root / BEST)):
      for later in (each for each in held.steps() if each > step):
        held.move(later, finished)
    if result := storage.read(self._root / layout.RESULT):
      with storage.accessing(self._root):
        (finished / f"result-{json.loads(result)['step']}.json").write_bytes(result)

  def save(
    self,
    step: int,
    state: State,
    frozen: Tree,
    keep_last: int,
    keep_every: int,
    keep_step: int | None = None,
    unlogged: str | None = None,
  ) -> None:
    """Returns once `state` is copied off the devices; the files are written in the background."""
    _require_finite(step, state.params)
    self.close()
    if jax.tree.leaves(frozen) and not hosts.on_leader(lambda: layout.is_complete(self._frozen)):
      store.save_tree(self._frozen, {PARAMS: frozen})
    self._store.save(
      step,
      _items(state),
      keep_last=keep_last,
      keep_every=keep_every,
      keep_step=keep_step,
      texts={layout.UNLOGGED: unlogged} if unlogged else {},
    )

  def unlogged(self, step: int) -> str:
    """What was saved under that name. A checkpoint of the first release has none."""
    return (storage.read(self._store.path(step) / layout.UNLOGGED) or b"").decode()

  def restore(self, step: int, state_shapes: State, frozen: Tree) -> tuple[State, Tree]:
    if jax.tree.leaves(frozen):
      frozen = store.restore_tree(self._frozen, {PARAMS: frozen})[PARAMS]
    items = {
      name: store.restore_tree(self._store.path(step), shapes, name)
      for name, shapes in _items(state_shapes).items()
    }
    return items[TRAINING]["state"]._replace(params=items[PARAMS]), frozen

  def check(self) -> None:
    """Raises if the last save has failed by now. It does not wait."""
    if not self._store.is_busy():
      self.close()

  def close(self) -> None:
    """Waits for the last save."""
    if self._store.wait() and hosts.is_leader():
      self._mark_saved()


class BestCheckpoint:
  """The weights that have scored best by `metric`, with their scores.

  It is all stored, so a resumed run chooses as an unbroken one does.
  """

  def __init__(self, folder: RunFolder, metric: str | None) -> None:
    self.metric = metric
    self._store = store.CheckpointStore(folder.root / BEST)
    # `best_step` and the evaluation at that step.
    self.kept: dict[str, Any] | None = hosts.on_leader(self._read) if metric else None

  def _read(self) -> dict[str, Any] | None:
    self._store.remove_partial()
    if not (steps := self._store.steps()):
      return None
    place = self._store.path(steps[-1])
    if problem := checksums.verify(place):
      raise Error(
        f"{place} is damaged: {problem}. Restore it from a copy, or remove it to choose among "
        "the steps to come."
      )
    stored = json.loads(storage.read(place / layout.SCORES) or b"null")
    files.check_version(stored, place / layout.SCORES, _SCORES_FORMAT, _SCORES_VERSION)
    return {"best_step": steps[-1], **stored["scores"]}

  def _score(self, scores: Mapping[str, Any]) -> float:
    """Higher is better."""
    if (key := f"eval/{self.metric}") not in scores:
      known = [name.removeprefix("eval/") for name in scores]
      raise Error(f"The evaluation has no {self.metric}. {suggestion(str(self.metric), known)}")
    return run_record.merit(key, scores[key])

  def _is_beaten_by(self, step: int, score: float) -> bool:
    """Of equal scores the later wins: a model that is stuck on one class still learns."""
    if self.kept is None:
      return True
    # A run that died after keeping a step meets that step, and those before it, again.
    return bool(step > self.kept["best_step"] and score >= self._score(self.kept))

  def offer(self, step: int, params: Tree, scores: dict[str, float]) -> None:
    if not self.metric or not scores:
      return
    score = self._score(scores)
    if not hosts.on_leader(lambda: self._is_beaten_by(step, score)):
      return
    _require_finite(step, params)
    record = {"format": _SCORES_FORMAT, "format_version": _SCORES_VERSION, "scores": scores}
    texts = {layout.SCORES: files.to_json(record, indent=2)}
    self._store.save(step, {PARAMS: params}, keep_last=1, texts=texts)
    hosts.on_each(self._store.wait)
    self.kept = {"best_step": step, **scores}

  def restore(self, shapes: Tree) -> Tree:
    assert self.kept
    return store.restore_tree(self._store.path(self.kept["best_step"]), shapes, PARAMS)
