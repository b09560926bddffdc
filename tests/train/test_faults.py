import errno
import random
import shutil
import time
import typing

import jax
import numpy as np
import pytest

import plmx
from plmx import storage
from plmx.checkpoints import checksums, layout, saved_model
from plmx.checkpoints.run_folder import BestCheckpoint, Checkpoints, RunFolder
from plmx.data import corpus
from plmx.train.trainer import Trainer
from tests import support
from tests.train import soak, toy_tasks
from tests.train.test_hosts import two_processes
from tests.train.toy_tasks import toy_config


def damaged_in_turn(folder):
  """Yields while each file has a flipped bit, at a few places, and while it is cut short."""
  rng = random.Random(0)
  for path in sorted(filter(lambda p: p.is_file() and p.stat().st_size, folder.rglob("*"))):
    whole = path.read_bytes()
    for where in (0, rng.random(), rng.random(), 1 - 1e-9, None):
      path.write_bytes(whole[:-2]) if where is None else support.flip_a_bit(path, where)
      yield path
      path.write_bytes(whole)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
  config = toy_config(toy_tasks.FrozenAndShared, checkpoint_every=1)
  plmx.run(support.changed(config, stop_at_step=3), workdir := tmp_path_factory.mktemp("run"))
  return config, workdir


def test_every_flipped_or_cut_checkpoint_file_is_caught_or_is_never_read(stopped, tmp_path, capsys):
  config, whole, broken = stopped[0], *(shutil.copytree(stopped[1], tmp_path / n) for n in "ab")
  for folder in (broken / "checkpoints/2", broken / "checkpoints/3", broken / "frozen"):
    missed = {path for path in damaged_in_turn(folder) if not checksums.verify(folder)}
    assert missed <= {folder / name for name in checksums.COMMIT_NOTES}
    assert checksums.verify(folder) is None
    for path in missed:
      path.write_bytes(b"\xff{")
  plmx.run(config, whole), plmx.run(config, broken)
  assert f"Resuming {broken} from step 3" in capsys.readouterr().err
  assert support.without_clocks(broken) == support.without_clocks(whole)
  assert layout.steps_in(broken / "checkpoints") == [3, 4]


def test_every_flipped_or_cut_corpus_file_is_caught(toy_corpus, tmp_path):
  copy = shutil.copytree(toy_corpus, tmp_path / "copy")
  for _ in damaged_in_turn(copy):
    with pytest.raises(plmx.Error, match=str(copy)):
      assert corpus.Corpus(copy).tokenizer
  assert corpus.Corpus(copy).tokenizer


def largest_file(folder):
  return max(filter(lambda p: p.is_file(), folder.rglob("*")), key=lambda p: p.stat().st_size)


def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_used(stopped, tmp_path, capsys):
  config, whole, broken = stopped[0], *(shutil.copytree(stopped[1], tmp_path / n) for n in "ab")
  support.flip_a_bit(largest_file(broken / "checkpoints/3/params"))
  with pytest.raises(plmx.Error, match="checkpoints/3 is damaged"):
    saved_model.restore(layout.newest_params(broken))
  plmx.run(config, whole), plmx.run(config, broken)
  assert f"{broken}/checkpoints/3 is damaged" in capsys.readouterr().err
  assert len(list(broken.glob("checkpoints/damaged-3-*/params"))) == 1
  assert support.without_clocks(broken) == support.without_clocks(whole)


def test_with_no_whole_checkpoint_nothing_is_touched(stopped, tmp_path):
  workdir = shutil.copytree(stopped[1], tmp_path / "run")
  for step in (2, 3):
    largest_file(workdir / f"checkpoints/{step}").write_bytes(b"")
  with pytest.raises(plmx.Error, match="checkpoints/3 is damaged.*no whole one"):
    plmx.run(stopped[0], workdir)
  assert layout.steps_in(workdir / "checkpoints") == [2, 3]


def test_a_failed_write_leaves_the_last_checkpoint_whole(stopped, tmp_path, monkeypatch):
  def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")

  config, workdir = support.changed(stopped[0], keep_checkpoints=1), tmp_path / "run"
  shutil.copytree(stopped[1], workdir)
  with monkeypatch.context() as patch, pytest.raises(plmx.Error, match="checkpoints/4.*No space"):
    patch.setattr(checksums, "write", full)
    plmx.run(config, workdir)
  assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["2", "3"]
  assert plmx.run(config, workdir) == {"step": 4, "skipped_steps": 0}


class State(typing.NamedTuple):
  params: dict
  count: np.ndarray


def state_at(step):
  return State({"w": jax.numpy.full(3, step, "float32")}, jax.numpy.array(step))


def save(checkpoints, step, frozen=None):
  checkpoints.save(step, state_at(step), frozen, keep_last=1, keep_every=0)


def entries(place):
  """The names in a folder, on a disk or in a bucket."""
  if storage.is_remote(place):
    return {name.partition("/")[0] for name in storage.listing(place)}
  return {path.name for path in place.iterdir()}


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
  if request.param == "disk":
    return RunFolder(tmp_path)
  return RunFolder(f"{request.getfixturevalue('bucket')}/{tmp_path.name}")


def test_asking_after_a_failed_write_deletes_no_older_checkpoint(folder, monkeypatch):
  checkpoints = Checkpoints(folder)
  save(checkpoints, 1)
  checkpoints.close()
  monkeypatch.setattr(checksums, "write", lambda _: 1 / 0)
  save(checkpoints, 2)
  deadline = time.monotonic() + 60
  with pytest.raises(plmx.Error, match="Cannot write the checkpoint .*checkpoints/2"):
    while time.monotonic() < deadline:
      checkpoints.check()
  assert Checkpoints(folder).latest_valid_step() == 1
  assert entries(folder.root / "checkpoints") == {"1"}


FAILING_LEADER = """
import os, signal, sys, jax, plmx
from etils import epath
from plmx.checkpoints import checksums, store
address, process, folder = sys.argv[1:]
jax.distributed.initialize(address, 2, int(process))
checksums.write = lambda _: 1 / 0
checkpoints = store.CheckpointStore(epath.Path(folder))
checkpoints.save(1, {"params": {"w": 1.0}}, keep_last=1)
signal.alarm(30)
try:
  checkpoints.wait()
except plmx.Error as error:
  print(error, flush=True)
  os._exit(2)
"""


def test_a_host_reports_its_failed_write_without_waiting_for_the_others(tmp_path):
  (status, said, log), _ = two_processes(lambda at, n: ["-c", FAILING_LEADER, at, n, tmp_path])
  assert status == 2 and "division by zero" in said, log


def test_what_a_kill_left_half_written_or_half_deleted_goes(folder):
  checkpoints, place = Checkpoints(folder), folder.root / "checkpoints"
  for step in (4, 40):
    checkpoints.save(step, state_at(step), None, keep_last=2, keep_every=0)
  checkpoints.close()
  for name in ("params/_METADATA", *checksums.COMMIT_NOTES):
    (place / "4" / name).unlink(missing_ok=True)
  drafts = ["41"] if folder.is_remote else ["41.orbax-checkpoint-tmp", ".draft-42"]
  for name in drafts:
    (place / name).mkdir(parents=True, exist_ok=True)
    (place / name / "half").write_text("x")

  assert checkpoints.latest_valid_step() == 40 and entries(place) == {"4", "40"}
  checkpoints.save(41, state_at(41), None, keep_last=2, keep_every=0)
  checkpoints.close()
  assert entries(place) == {"40", "41"} and checksums.verify(place / "40") is None


def test_a_second_attempt_keeps_nothing_of_one_that_died_unsaved(folder):
  checkpoints = Checkpoints(folder)
  checkpoints.mark_unsaved()
  BestCheckpoint(folder, "f1").offer(5, state_at(5).params, {"eval/f1": 0.9})
  (folder.root / "frozen").mkdir(parents=True, exist_ok=True)
  (folder.root / "frozen/checksums.json").write_text("Half deleted.")
  assert checkpoints.latest_valid_step() == 0 and checkpoints.is_unsaved()

  checkpoints.mark_unsaved()
  assert BestCheckpoint(folder, "f1").kept is None
  save(checkpoints, 1, frozen=state_at(7).params)
  checkpoints.close()
  assert not checkpoints.is_unsaved() and checkpoints.latest_valid_step() == 1
  state, frozen = checkpoints.restore(1, state_at(0), state_at(0).params)
  assert (state.count, state.params["w"].tolist(), frozen["w"].tolist()) == (1, [1] * 3, [7] * 3)


def test_a_wildcard_in_a_buckets_folder_is_refused():
  with pytest.raises(plmx.Error, match="wildcards"):
    RunFolder("gs://pail/run[12]")


def test_the_last_few_and_every_kth_are_kept_and_a_trace_is_taken(tmp_path):
  settings = {"steps": 11, "checkpoint_every": 2, "keep_every": 3, "profile_steps": 2}
  plmx.run(toy_config(toy_tasks.Line, **settings), tmp_path)
  assert layout.steps_in(tmp_path / "checkpoints") == [3, 6, 9, 10, 11]
  assert next(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")).stat().st_size


def test_weights_that_overflow_are_never_saved(tmp_path):
  with pytest.raises(plmx.Error, match="After step 1 some weights are not finite"):
    plmx.run(toy_config(toy_tasks.Line, optimizer__learning_rate=3e38, steps=1), tmp_path)
  assert not layout.steps_in(tmp_path / "checkpoints")


def test_out_of_memory_says_what_to_lower(tmp_path, monkeypatch):
  def exhausted(*_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

  monkeypatch.setattr(Trainer, "step", exhausted)
  with pytest.raises(
    plmx.Error, match="ran out while running step 1. Lower microbatch_size from 4"
  ):
    plmx.run(toy_config(toy_tasks.Line), tmp_path)


def test_a_run_killed_at_random_moments_ends_as_an_undisturbed_one(toy_corpus, tmp_path):
  soak.soak(toy_corpus, tmp_path, kills=3, seed=0)  # It compares weights and history.
