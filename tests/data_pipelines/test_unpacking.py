"""Compressed inputs, which the workers unpack."""

import bz2
import gzip
import json
import lzma
import os
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import plmx
from plmx.data import bzip2
from plmx.data.text_files import DamagedFile, Source
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.data_pipelines import executors, parts
from plmx.data_pipelines.prepare import prepare
from tests import support
from tests.data_pipelines.reading import contents

LINES = [
  json.dumps({"id": n, "text": f"w{n} w7\nw{n % 12}", "title": "北京", "links": [n * 7 % 90]})
  + "\r\n"
  for n in range(96)
]
CONTENT = "".join(LINES).replace("\\u5317", "北").encode()
IN_TURN = executors.Executor(None).map


def streams(content, size=101):
  """Cut anywhere: inside lines, characters and line endings."""
  return [bz2.compress(content[at : at + size]) for at in range(0, len(content), size)]


@pytest.fixture(autouse=True)
def small_parcels(monkeypatch):
  monkeypatch.setattr(bzip2, "PARCEL_BYTES", 300)
  monkeypatch.setattr(parts, "PACKED_BYTES", 300)


def text_of(path, content, map_with=IN_TURN):
  path.write_bytes(content)
  return "".join(Source(path).text(map_with))


@pytest.mark.parametrize("limit", [None, "_MOST_PACKED", "_MOST_UNPACKED"])
def test_streams_give_the_text_also_around_one_that_is_too_large(tmp_path, monkeypatch, limit):
  if limit:
    monkeypatch.setattr(bzip2, limit, 1000)
  noise = np.random.default_rng(0).bytes(3000).hex().encode()
  packed = [*streams(CONTENT), bz2.compress(b""), bz2.compress(noise), *streams(CONTENT), b"\0\0"]
  want = (CONTENT + noise + CONTENT).decode().replace("\r", "")
  assert text_of(tmp_path / "x", b"".join(packed)) == want


@pytest.mark.parametrize("map_with", [None, IN_TURN])
@pytest.mark.parametrize("number", [40, 95])
@pytest.mark.parametrize("at", [0, 5, 11])  # Its header, its block's, and that block's checksum.
def test_a_damaged_stream_is_named_by_the_line_before_it(tmp_path, map_with, number, at):
  packed = [bytearray(bz2.compress(line.encode())) for line in LINES]
  packed[number][at] ^= 1
  with pytest.raises(DamagedFile, match=f"x cannot be read past line {number}:"):
    text_of(tmp_path / "x", b"".join(packed), map_with)


def test_a_dead_worker_is_not_taken_for_a_damaged_file(tmp_path):
  def broken(function, items):
    raise BrokenProcessPool

  with pytest.raises(BrokenProcessPool):
    text_of(tmp_path / "x", b"".join(streams(CONTENT)), broken)


@pytest.fixture
def dump(tmp_path):
  """Many files, and then one of many streams, which is too large to leave to one worker."""
  (folder := tmp_path / "dump").mkdir()
  for n in range(12):
    pack = [gzip.compress, bz2.compress, lzma.compress][n % 3]
    (folder / f"{n:02}.jsonl.z").write_bytes(pack("".join(LINES[4 * n : 4 * n + 4]).encode()))
  (folder / "last.jsonl.bz2").write_bytes(b"".join(streams("".join(LINES[48:]).encode())))
  return folder


def test_workers_unpack_everything_and_change_no_byte(prepared, dump, tmp_path, monkeypatch):
  (tmp_path / "plain.jsonl").write_text("".join(LINES))
  want = contents(prepared(tmp_path / "plain.jsonl").path)
  assert contents(prepared(dump).path) == want
  text, read_here = Source.text, set()

  def noting(source, map_with=None):
    if map_with:  # Choosing a reader looks only at a file's start.
      read_here.add(os.path.basename(source.path))
      monkeypatch.setattr(bz2, "BZ2Decompressor", None)
    return text(source, map_with)

  monkeypatch.setattr(Source, "text", noting)
  assert contents(prepared(dump, workers=2).path) == want and read_here == {"last.jsonl.bz2"}


def test_a_worker_names_the_file_and_line_and_any_number_of_workers_resumes(
  prepared, dump, toy_corpus, tmp_path, capsys
):
  want, good = contents(prepared(dump).path), (dump / "09.jsonl.z").read_bytes()
  (dump / "09.jsonl.z").write_bytes(gzip.compress(gzip.decompress(good) + b"broken"))
  options = {"inputs": [dump], "output": tmp_path / "c", "tokenizer": load_tokenizer(toy_corpus)}
  with pytest.raises(plmx.Error, match="09.jsonl.z, line 5: not valid JSON"):
    prepare(**options, workers=2)
  (dump / "09.jsonl.z").write_bytes(good)
  finished = len(list(tmp_path.glob(".c.shards/*.npz")))
  prepare(**options, workers=1)
  assert finished > 2 and "Resumed: " in capsys.readouterr().err
  assert contents(tmp_path / "c") == want


def test_what_is_kept_of_damaged_files_does_not_depend_on_the_workers(prepared, dump):
  os.truncate(dump / "03.jsonl.z", (dump / "03.jsonl.z").stat().st_size - 9)
  (dump / "04.jsonl.z").write_bytes(b"\x1f\x8b???")
  (dump / "last.jsonl.bz2").write_bytes((dump / "last.jsonl.bz2").read_bytes() * 4)
  support.flip_a_bit(dump / "last.jsonl.bz2", 0.9)
  one, two = (prepared(dump, skip_bad=True, workers=workers) for workers in (1, 2))
  assert contents(one.path) == contents(two.path) and one.num_documents == len(LINES) - 8
  assert one.manifest["summary"]["dropped"]["damaged_files"] == 3
