import numpy as np
import pytest
import scipy.sparse

from plmx.data.corpus import Corpus
from plmx.data.pretraining import nearest, tfidf
from plmx.data_pipelines import sample, vocabulary
from plmx.data_pipelines.prepare import prepare
from tests import support
from tests.data_pipelines.reading import graph_of


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_neighbours_are_those_of_scikit_learn_for_any_block_size(tmp_path, monkeypatch, kind):
  vectorizer = support.need("sklearn.feature_extraction.text").TfidfVectorizer(sublinear_tf=True)
  words = ([w for w in d.text.split() if w.isascii() and w.isalpha()] for d in sample.read()[:90])
  texts = [*dict.fromkeys(" ".join(some[:80]) for some in words), "zzz"]
  source = support.write_jsonl(tmp_path / "texts", [{"text": text} for text in texts])
  tokenizer = vocabulary.train(texts * 20, kind=kind, vocab_size=300)
  prepare([source], tmp_path / "out", tokenizer=tokenizer, tfidf_links=5)

  weights = vectorizer.fit_transform(texts).toarray()
  cosines = weights @ weights.T - 2 * np.eye(len(texts))
  closest = [[n for n in np.argsort(-row, kind="stable")[:5] if row[n] > 0] for row in cosines]
  corpus, expected = Corpus(tmp_path / "out"), [n for row in closest for n in row]
  assert closest[-1] == [] and corpus.links.tolist() == expected
  assert np.diff(corpus.link_bounds).tolist() == [len(row) for row in closest]
  monkeypatch.setattr(tfidf, "_TOKENS_AT_ONCE", 500)
  monkeypatch.setattr(nearest, "_CELLS_AT_ONCE", 700)
  assert tfidf.neighbours(corpus, 5)[0].tolist() == expected
  monkeypatch.setattr(tfidf, "MOST_EXACT", 0)  # Among so few, the quick search misses none.
  assert tfidf.neighbours(corpus, 5)[0].tolist() == expected
  monkeypatch.setattr(nearest, "_LISTED", 2)
  assert tfidf.neighbours(corpus, 5)[0].tolist() != expected
  assert tfidf.neighbours(corpus, 5, exact=True)[0].tolist() == expected


@pytest.mark.parametrize("most_exact", [0, 4])
def test_a_tie_goes_to_the_earlier_document(prepared, tmp_path, monkeypatch, most_exact):
  monkeypatch.setattr(tfidf, "MOST_EXACT", most_exact)
  records = [{"id": n, "text": f"w1 w{n}"} for n in (2, 4, 5, 7)]
  corpus = prepared(support.write_jsonl(tmp_path / "texts", records), tfidf_links=2)
  assert graph_of(corpus) == {"2": ["4", "5"], "4": ["2", "5"], "5": ["2", "4"], "7": ["2", "4"]}


def test_the_quick_search_finds_most_neighbours_though_it_looks_at_few(monkeypatch):
  rng, size = np.random.default_rng(0), 1500
  of_its_topic = 50 + rng.integers(100, size=(size, 1)) * 20 + rng.integers(40, size=(size, 12))
  words = np.hstack([of_its_topic, rng.integers(50, size=(size, 12))])
  weights = np.zeros((size, words.max() + 1))
  np.put_along_axis(weights, words, np.where(words < 50, 1, 3) + rng.random(words.shape), axis=1)
  weights /= np.linalg.norm(weights, axis=1, keepdims=True)
  cosines = weights @ weights.T - 2 * np.eye(size)
  monkeypatch.setattr(nearest, "_LISTED", 20)
  monkeypatch.setattr(nearest, "_LOOKED_AT", 150)
  found = nearest.approximate(scipy.sparse.csr_array(weights), 3)
  theirs = np.take_along_axis(cosines, found, axis=1)
  assert (theirs > 0).all() and (np.diff(theirs) <= 0).all()
  assert (theirs >= np.sort(cosines)[:, -3, None]).mean() > 0.95


def test_documents_without_words_have_no_neighbours():
  nothing = scipy.sparse.csr_array((3, 0))
  assert nearest.approximate(nothing, 2).tolist() == [[-1, -1]] * 3
