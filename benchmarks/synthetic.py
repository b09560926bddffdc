"""A corpus of random tokens with the sentence and word lengths of real text."""

from pathlib import Path

import numpy as np

from plmx import files
from plmx.data.corpus_writer import CorpusWriter, TokenizedDocument
from plmx.data.wordpiece import SPECIAL_TOKENS, wordpiece_tokenizer


def write_corpus(folder: Path, vocab_size: int, documents: int = 2000) -> Path:
  """Documents of 100 sentences of about 30 tokens, in words of about 1.7 tokens."""
  rng, first = np.random.default_rng(0), len(SPECIAL_TOKENS) + 1
  pieces = [*SPECIAL_TOKENS, "<eod>", *(f"w{n}" for n in range(first, vocab_size))]
  tokenizer = wordpiece_tokenizer(pieces, lowercase=True, strip_accents=False, source="synthetic")

  def document(number: int) -> TokenizedDocument:
    lengths = rng.integers(5, 56, 100)
    tokens, starts = rng.integers(first, vocab_size, lengths.sum()), rng.random(lengths.sum()) < 0.6
    return TokenizedDocument(str(number), "", tokens, starts, lengths, (), ())

  with files.new_folder(folder) as draft:
    writer = CorpusWriter(draft, tokenizer)
    writer.add([document(number) for number in range(documents)])
    writer.finish({"unknown_rate": 0.0})
  return folder
