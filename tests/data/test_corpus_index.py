"""A corpus that is large enough to be indexed, here at a toy's size."""

import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plmx
from benchmarks import synthetic
from plmx import files
from plmx.data import column, corpus_index
from plmx.data.corpus import Corpus, Strings
from plmx.data.pretraining.chunks import Documents, fill_within, index_chunks
from plmx.train.trainer import make_task
from tests import support

ROWS = np.arange(8)
METHODS = {
  "single": ("bert_tiny", {"data__pairs": "none", "data__masking": "entity"}),
  "pairs": ("bert_tiny", {"data__check_pairs": True}),
  "links": ("linkbert_tiny", {}),
  "random links": ("linkbert_tiny", {"data__link_graph": "random"}),
  "tf-idf": ("linkbert_tiny", {"data__link_graph": "tfidf", "data__link_exact": True}),
  "entities": ("ernie_tiny", {"data__min_entities": 2, "model__num_layers": 2}),
  "xlnet": ("xlnet_tiny", {}),
}


@pytest.fixture
def large(monkeypatch):
  def turn_on(at_once=97):
    monkeypatch.setattr(corpus_index, "LARGE_BYTES", 0)
    monkeypatch.setattr(column, "AT_ONCE", at_once)

  return turn_on


def write(folder, documents=150, copies=2):
  """Every document comes `copies` times, each under an id of its own."""
  part = synthetic.random_documents(np.random.default_rng(0), 99, range(documents), 6, 16)
  part.word_starts[0] = True
  parts = (part._replace(id_hashes=part.id_hashes // np.uint64(n + 1)) for n in range(copies))
  return synthetic.store(folder, synthetic.tokenizer_of(99), parts)


def start(folder, experiment="bert_tiny", rows=ROWS, **changes):
  changes = {"data__seq_len": 96, "data__check_pairs": False, **changes}
  config = support.small_config(folder, experiment, **changes)
  task = make_task(config)[0]
  return task.train_rows, task.batch(5, rows), task.eval_batch(rows)


@pytest.mark.parametrize("method", METHODS)
def test_an_index_changes_no_row_and_is_made_once(tmp_path, large, capsys, method):
  experiment, changes = METHODS[method]
  if method == "entities":
    (tmp_path / "vectors.txt").write_text("".join(f"Q{n} 1 2 3 4\n" for n in range(0, 20_000, 2)))
    changes = changes | {"data__entity_vectors": str(tmp_path / "vectors.txt")}
  want = start(folder := write(tmp_path / "corpus"), experiment, **changes)
  assert not (folder / corpus_index.FOLDER).exists()
  assert "are left out of training" in capsys.readouterr().err
  large()
  for is_first in (True, False):
    np.testing.assert_equal(start(folder, experiment, **changes), want)
    log = capsys.readouterr().err
    assert ("Indexing" in log) == is_first and "are left out of training" in log


def test_other_settings_get_an_index_of_their_own(tmp_path, monkeypatch):
  folder, other = write(tmp_path / "corpus"), write(tmp_path / "other", 20, copies=1)
  settings = [
    {},
    {"data__seq_len": 80},
    {"data__eval_fraction": 0.2},
    {"data__drop_overlap": False},
    {"data__eval_path": str(other)},
    {"data__pairs": "none"},
  ]
  want = [start(folder, **changes) for changes in settings]
  monkeypatch.setattr(corpus_index, "LARGE_BYTES", 0)
  np.testing.assert_equal([start(folder, **changes) for changes in settings], want)


def test_chunks_are_numbered_by_their_place_in_a_document_and_then_by_document(tmp_path, large):
  large(at_once=7)
  corpus, numbers, want = Corpus(write(tmp_path / "corpus", 40)), np.arange(0, 80, 3), []
  for number in numbers:
    first, last = corpus.document_bounds[number : number + 2]
    want += [(n - first, corpus.sentence_bounds[n]) for n in range(first, last)]

  def one_sentence(corpus, starts, limits):
    return corpus.sentence_bounds[np.searchsorted(corpus.sentence_bounds, starts) + 1]

  chunks = index_chunks(Documents(corpus, numbers), one_sentence)
  assert chunks[np.arange(len(chunks))].starts.tolist() == [at for _, at in sorted(want)]


@pytest.mark.parametrize("method", ["pairs", "links", "xlnet"])
def test_a_later_start_reads_and_holds_no_more_of_a_larger_corpus(
  tmp_path, large, monkeypatch, method
):
  large(at_once=1 << 20)
  for module in (column, corpus_index):
    monkeypatch.setattr(module, "BLOCK_BYTES", 256)
  experiment, checked, peaks = METHODS[method][0], [], []
  for documents in (1000, 10_000):
    folder = write(tmp_path / str(documents), documents, copies=1)
    start(folder, experiment, ROWS[:1], data__eval_fraction=20 / documents)
    with monkeypatch.context() as patch:
      sizes, crc = [], column.google_crc32c.value
      patch.setattr(column.google_crc32c, "value", lambda x, s=sizes, f=crc: s.append(1) or f(x))
      tracemalloc.start()
      start(folder, experiment, ROWS[:1], data__eval_fraction=20 / documents)
      checked.append(len(sizes)), peaks.append(tracemalloc.get_traced_memory()[1])
      tracemalloc.stop()
  # One number for each document would be 280 blocks, and 72 kB, more.
  assert 0 < checked[1] < checked[0] + 140 and peaks[1] < peaks[0] + 60_000


def test_a_damaged_block_stops_every_row_that_reads_it(tmp_path, large):
  large(at_once=1 << 20)
  config = support.small_config(write(tmp_path / "corpus", 600, 1), data__check_pairs=False)
  good = make_task(config)[0]
  want = [good.batch(0, ROWS[:1] + row) for row in range(40)]
  support.flip_a_bit(tmp_path / "corpus/tokens.npy")
  task, refused = make_task(config)[0], 0
  for row, batch in enumerate(want):
    try:
      np.testing.assert_equal(task.batch(0, ROWS[:1] + row), batch)
    except plmx.Error as error:
      refused += 1
      assert "tokens.npy is missing or damaged" in str(error)
  assert 0 < refused < 20


def test_a_new_corpus_brings_its_checksums_and_an_older_one_is_read_whole_once(
  tmp_path, large, capsys
):
  older, damaged = write(tmp_path / "older"), write(tmp_path / "damaged")
  large()
  assert Corpus(write(tmp_path / "new")).fingerprint == Corpus(older).fingerprint
  Corpus(older)
  log = capsys.readouterr().err
  assert log.count("tokens.") == 1 and "Indexing " + str(tmp_path / "new") not in log
  support.flip_a_bit(damaged / "tokens.npy")
  with pytest.raises(plmx.Error, match="tokens.npy.*checksum"):
    Corpus(damaged)


def test_a_damaged_index_is_made_again_or_says_how(tmp_path, large):
  large(at_once=1 << 20)
  corpus = Corpus(write(tmp_path / "corpus"))
  index = corpus.path / corpus_index.FOLDER

  def chunks():
    everything = Documents(corpus, np.arange(corpus.num_documents))
    return index_chunks(everything, fill_within, max_tokens=50).starts.tolist()

  want = chunks()
  (record,), (starts,) = index.glob("chunks*.json"), index.glob("chunks*.starts.npy")
  for damage in (starts.unlink, lambda: os.truncate(starts, 200), lambda: record.write_text("{")):
    damage()
    assert chunks() == want
  support.flip_a_bit(starts)
  with pytest.raises(plmx.Error, match=f"Remove {record}"):
    chunks()
  record.unlink()
  assert chunks() == want


@pytest.mark.parametrize("place", ["read-only", "a bucket's copy"])
def test_a_corpus_that_cannot_keep_an_index_has_it_in_the_cache(
  tmp_path, large, monkeypatch, capsys, place
):
  monkeypatch.setenv("PLMX_CACHE", str(tmp_path / "cache"))
  folder = write((tmp_path if place == "read-only" else files.cache_folder("buckets")) / "corpus")
  if place == "read-only":  # Permissions do not hold for root.
    monkeypatch.setattr(os, "access", lambda path, mode: not path.is_relative_to(folder))
  before, want = sorted(folder.iterdir()), Corpus(folder).split(0.1)
  large()
  for is_first in (True, False):
    np.testing.assert_equal(list(map(np.asarray, Corpus(folder).split(0.1))), list(want))
    assert ("Indexing" in capsys.readouterr().err) == is_first
  assert sorted(folder.iterdir()) == before


def test_an_index_travels_with_its_corpus_and_racing_starts_make_it_once(tmp_path, large, capsys):
  large()
  folder = write(tmp_path / "corpus")
  with ThreadPoolExecutor(3) as pool:
    found = list(pool.map(lambda _: Corpus(folder).token_bounds.tolist(), range(3)))
  found.append(Corpus(shutil.copytree(folder, tmp_path / "copy")).token_bounds.tolist())
  want = np.load(folder / "sentence_bounds.npy")[np.load(folder / "document_bounds.npy")]
  assert found == [want.tolist()] * 4 and capsys.readouterr().err.count("Indexing") == 1


def test_strings_are_listed_as_they_are_indexed():
  assert list(Strings.of(["Å", "", "北京"])) == ["Å", "", "北京"]
