import numpy as np
import pytest

import plmx
from plmx.data.pretraining import masking, pairs
from plmx.data.pretraining.sampler import PERIOD, Mixture, SamplerConfig
from plmx.tasks.corpora import Corpora
from tests import support


class Counting:
  layout = None

  def __init__(self, name, rows_per_epoch):
    self.name, self.rows_per_epoch = name, rows_per_epoch

  def rows(self, counters, mask_rate):
    return {"source": np.full(len(counters), self.name), "counter": counters}


def test_each_source_is_read_in_order_at_its_share():
  sizes, shares = [500_000, 31_234, 90_000], np.array([0.7, 0.25, 0.05])
  mixture = Mixture([Counting(*pair) for pair in enumerate(sizes)], [14, 5, 1])
  rows = mixture.rows(np.arange(2 * PERIOD + 64))
  for source in range(3):
    counters = rows["counter"][rows["source"] == source]
    np.testing.assert_array_equal(counters, np.arange(len(counters)))
  in_batches = (rows["source"].reshape(-1, 64, 1) == np.arange(3)).sum(1)
  assert np.abs(in_batches - 64 * shares).max() < 2
  assert mixture.rows_per_epoch == np.argmax(rows["counter"] >= np.take(sizes, rows["source"]))
  some = np.array([PERIOD + 5, 3, 77])
  np.testing.assert_array_equal(mixture.rows(some)["counter"], rows["counter"][some])


@pytest.fixture
def halves(tmp_path):
  """Two raw files. The words of the first are below w700, and those of the second above."""
  for name, start in {"low": 10, "high": 710}.items():
    texts = [f"w{n} w{n + 1}\nw{n + 2} w{n + 3}" for n in range(start, start + 400, 4)]
    (tmp_path / name).write_text("\n\n".join(texts))
  return f"{tmp_path}/low,{tmp_path}/high"


def test_rows_come_from_one_corpus_each_in_the_given_shares(halves, toy_corpus):
  config = support.small_config(f"{halves},{toy_corpus}", data__weights=(3, 1, 1e-9))
  corpora, recipe = (
    Corpora(config, None),
    SamplerConfig(seq_len=16, pairs=pairs.NextSentencePairs, masking=masking.choose_tokens),
  )
  rows = corpora.samplers(recipe, seed=1)[0].rows(np.arange(200))
  ids = rows["ids"].copy()
  ids[rows["is_target"].nonzero()[0], rows["target_positions"][rows["is_target"]]] = 0
  words = [[p for p in corpora.tokenizer.pieces(row) if p[0] == "w"] for row in ids]
  sides = [{int(word[1:]) < 700 for word in row} for row in words]
  assert (sides.count({True}), sides.count({False})) == (150, 50)
  again = Corpora(config, None).samplers(recipe, seed=1)[0].rows(np.arange(100, 200))
  assert all(np.array_equal(again[name], rows[name][100:]) for name in rows)


def test_raw_parts_share_one_vocabulary_trained_on_them_all(tmp_path):
  (tmp_path / "latin").write_text("\n".join(f"word {n}" for n in range(9)))
  (tmp_path / "greek").write_text("\n".join(f"λογος λογος λογος {n}" for n in range(9)))
  corpora = Corpora(support.small_config(f"{tmp_path}/latin,{tmp_path}/greek"), None)
  assert [part.corpus.manifest["summary"]["unknown_rate"] for part in corpora.train] == [0, 0]
  sizes = np.array([len(part.corpus.tokens) for part in corpora.train])
  np.testing.assert_allclose(corpora.weights, sizes / sizes.sum())


@pytest.mark.parametrize("weights", [(1,), (1, 0), (1, "a")])
def test_weights_that_do_not_fit_are_refused(halves, weights):
  with pytest.raises(plmx.Error, match="data.weights.*2 corpora"):
    Corpora(support.small_config(halves, data__weights=weights), None)
