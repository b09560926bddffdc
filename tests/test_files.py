"""Outputs appear whole, on any disk, and caches notice every change."""

import os
import subprocess

import numpy as np
import pytest

import plmx
from plmx import files
from plmx.data.knowledge import vectors
from plmx.data_pipelines.cache import open_corpus
from tests import support
from tests.train import toy_tasks


@pytest.fixture
def small_disk(tmp_path):
  """A new disk of 64 kB, mounted on an empty folder."""
  (disk := tmp_path / "disk").mkdir()
  if subprocess.run(
    ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], capture_output=True
  ).returncode:
    pytest.skip("needs the right to mount")
  (disk / "lost+found").mkdir()
  yield disk
  subprocess.run(["umount", disk], check=True)


def test_a_mount_point_is_an_output_folder_and_a_full_one_is_left_empty(small_disk):
  with (
    pytest.raises(plmx.Error, match="No space left.*Make room"),
    files.new_folder(small_disk) as draft,
  ):
    np.save(draft / "large.npy", np.zeros(10**5))
  with files.new_folder(small_disk) as draft:
    (draft / "small.txt").write_text("whole")
  assert sorted(os.listdir(small_disk)) == ["lost+found", "small.txt"]


def test_an_empty_folder_is_filled_and_not_replaced(toy_corpus, tmp_path, capsys):
  (output := tmp_path / "output").mkdir()
  (output / "lost+found").mkdir()
  before, flags = output.stat().st_ino, ("--tokenizer", toy_corpus, "--output", output)
  assert support.command(capsys, "prepare", toy_corpus.parent / "toy.jsonl", *flags)[0] == 0
  assert output.stat().st_ino == before and os.listdir(tmp_path) == ["output"]
  assert set(os.listdir(output)) == {"lost+found", *os.listdir(toy_corpus)}


def test_a_new_disk_is_a_run_folder(tmp_path):
  (tmp_path / "lost+found").mkdir()
  assert plmx.run(toy_tasks.toy_config(toy_tasks.Line, steps=1), tmp_path)["step"] == 1


@pytest.mark.parametrize(
  "error",
  [
    OSError(122, "Disk quota exceeded"),
    OSError("80000 requested and 512 written"),
    RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)"),
  ],
)
@pytest.mark.parametrize("new", [files.new_file, files.new_folder])
def test_each_librarys_word_for_a_full_disk_becomes_a_clear_error(tmp_path, new, error):
  with (
    pytest.raises(plmx.Error, match="Cannot write .*output.*Make room"),
    new(tmp_path / "output"),
  ):
    raise error
  with pytest.raises(KeyError), new(tmp_path / "output"):
    raise KeyError("another fault")
  assert not os.listdir(tmp_path)


def test_a_file_rewritten_at_the_same_size_and_time_is_read_again(toy_corpus, tmp_path):
  tokenizer = open_corpus(toy_corpus).tokenizer
  for number in (1, 2):
    (tmp_path / "text.txt").write_text(f"w{number} w4 w5\n")
    (tmp_path / "v.txt").write_text(f"Q1 {number} 0\n")
    for path in tmp_path.iterdir():
      os.utime(path, (1e9, 1e9))
    first = open_corpus(tmp_path / "text.txt", tokenizer).tokens[0]
    assert first == tokenizer.backend.token_to_id(f"w{number}")
    assert vectors.open_vectors(tmp_path / "v.txt").array.tolist() == [[number, 0]]


def test_an_export_of_vectors_is_a_copy_and_a_changed_one_is_refused(tmp_path, capsys):
  def export(source, output):
    flags = "--format=vectors", "--output", tmp_path / output
    return support.command(capsys, "export", tmp_path / source, *flags)

  (tmp_path / "v.txt").write_text("Q1 1 0\nQ2 0 1\n")
  assert export("v.txt", "first")[0] == export("first", "second")[0] == 0
  assert {path.stat().st_nlink for path in tmp_path.glob("*/*")} == {1}
  np.save(tmp_path / "second/vectors.npy", 7 * np.eye(2, dtype=np.float32))
  assert np.load(tmp_path / "first/vectors.npy").tolist() == [[1, 0], [0, 1]]
  status, _, log = export("second", "third")
  assert status == 2 and "does not match its checksum" in log and not (tmp_path / "third").exists()
