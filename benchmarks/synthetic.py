"""A corpus of random tokens with the sentence and word lengths of real text."""

from pathlib import Path

import numpy as np

from plmx import files
from plmx.data.corpus import Strings, hash_id
from plmx.data.corpus_writer import CorpusWriter, TokenizedDocuments
from plmx.data.wordpiece import SPECIAL_TOKENS, wordpiece_tokenizer


def write_corpus(folder: Path, vocab_size: int, documents: int = 2000) -> Path:
  """Documents of 100 sentences of about 30 tokens, in words of about 1.7 tokens."""
  rng, first = np.random.default_rng(0), len(SPECIAL_TOKENS) + 1
  pieces = [*SPECIAL_TOKENS, "<eod>", *(f"w{n}" for n in range(first, vocab_size))]
  tokenizer = wordpiece_tokenizer(pieces, lowercase=True, strip_accents=False, source="synthetic")
  ids, lengths = [str(n) for n in range(documents)], rng.integers(5, 56, 100 * documents)
  everything = TokenizedDocuments(
    tokens=rng.integers(first, vocab_size, lengths.sum()),
    word_starts=rng.random(lengths.sum()) < 0.6,
    sentence_lengths=lengths,
    sentence_counts=np.full(documents, 100),
    id_hashes=np.array([hash_id(name) for name in ids], np.uint64),
    ids=Strings.of(ids),
    titles=Strings.of(ids),
    link_counts=np.zeros(documents, int),
  )
  with files.new_folder(folder) as draft:
    writer = CorpusWriter(draft, tokenizer)
    writer.add(everything)
    writer.finish({})
  return folder
