"""The time and memory of linking a corpus by TF-IDF, and its recall against the exact search.

python -m benchmarks.links CORPUS [--documents 1000000]
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import synthetic
from plmx.data import ragged
from plmx.data.corpus import Corpus, Strings
from plmx.data.corpus_writer import TokenizedDocuments
from plmx.data.pretraining import nearest, tfidf

_NEIGHBOURS, _SAMPLED = 5, 1000
_WORDS, _PASSAGE, _AT_ONCE = 80, 2000, 10_000


def generate(corpus: Corpus, count: int) -> Iterator[TokenizedDocuments]:
  """Each document is 80 words, drawn from a random passage of 2,000, so that it has a topic."""
  rng, bounds = np.random.default_rng(0), np.flatnonzero(corpus.word_starts)
  for first in range(0, count, _AT_ONCE):
    size = min(_AT_ONCE, count - first)
    passages = rng.integers(len(bounds) - _PASSAGE - 1, size=(size, 1))
    words = passages + rng.integers(_PASSAGE, size=(size, _WORDS))
    lengths = bounds[words + 1] - bounds[words]
    places = ragged.ranges(bounds[words].ravel(), lengths.ravel())
    yield TokenizedDocuments(
      tokens=corpus.tokens[places],
      word_starts=corpus.word_starts[places],
      sentence_lengths=lengths.sum(1),
      sentence_counts=np.ones(size, int),
      id_hashes=np.arange(first, first + size, dtype=np.uint64),
      ids=Strings.of([""] * size),
      titles=Strings.of([""] * size),
      link_counts=np.zeros(size, int),
    )


def measure(corpus: Corpus) -> dict[str, float]:
  """The exact search is run for a sample of the documents, and its time scaled to all."""
  size, start = corpus.num_documents, time.process_time()
  matrix = tfidf.weights(corpus)
  found = nearest.approximate(matrix, _NEIGHBOURS)
  seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

  sample = np.random.default_rng(0).choice(size, min(_SAMPLED, size), replace=False)
  start = time.process_time()
  true = nearest.exact(matrix, _NEIGHBOURS, sample)
  exact_seconds = (time.process_time() - start) * size / len(sample)

  def cosines(others: np.ndarray) -> float:
    rows, ranks = np.nonzero(others >= 0)
    return matrix[sample[rows]].multiply(matrix[others[rows, ranks]]).sum()

  return {
    "documents": size,
    "distinct_words_a_document": matrix.nnz / size,
    "cpu_seconds": seconds,
    "peak_mb": peak * 1024 / 1e6,
    "exact_cpu_seconds": exact_seconds,
    "recall": (true[:, :, None] == found[sample, None]).any(2)[true >= 0].mean(),
    "share_of_the_cosine": cosines(found[sample]) / cosines(true),
  }


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("corpus", help="a prepared corpus of real text")
  parser.add_argument("--documents", type=int, help="generate so many from its words instead")
  arguments = parser.parse_args()
  corpus = Corpus(arguments.corpus)
  with tempfile.TemporaryDirectory() as folder:
    if arguments.documents:
      parts = generate(corpus, arguments.documents)
      corpus = Corpus(synthetic.store(Path(folder), corpus.tokenizer, parts))
    print(json.dumps(measure(corpus)))


if __name__ == "__main__":
  main()
