"""Corpora of random tokens, with the sentence and word lengths of real text."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from plmx import files
from plmx.data.corpus import Strings, hash_id
from plmx.data.corpus_writer import CorpusWriter, TokenizedDocuments
from plmx.data.knowledge.vectors import write_vectors
from plmx.data.tokenizers import Tokenizer
from plmx.data.tokenizers.wordpiece import SPECIAL_TOKENS, wordpiece_tokenizer

_ENTITIES, _TOKENS_A_MENTION, _LINKS = 20_000, 16, 4
_FIRST_WORD = len(SPECIAL_TOKENS) + 1


def tokenizer_of(vocab_size: int) -> Tokenizer:
  pieces = [*SPECIAL_TOKENS, "<eod>", *(f"w{n}" for n in range(_FIRST_WORD, vocab_size))]
  return wordpiece_tokenizer(pieces, lowercase=True, strip_accents=False, source="synthetic")


def random_documents(
  rng: np.random.Generator, vocab_size: int, numbers: range, sentences: int, tokens_a_mention: int
) -> TokenizedDocuments:
  """Sentences of about 30 tokens, in words of about 1.7. Documents have links and mentions."""
  documents = len(numbers)
  counts = rng.integers(sentences // 2, sentences * 3 // 2 + 1, documents)
  ids, lengths = [str(n) for n in numbers], rng.integers(5, 56, counts.sum())
  mentions = np.arange(0, lengths.sum(), tokens_a_mention)
  links = (np.arange(documents)[:, None] + np.arange(1, _LINKS + 1)) % documents
  return TokenizedDocuments(
    tokens=rng.integers(_FIRST_WORD, vocab_size, lengths.sum()),
    word_starts=rng.random(lengths.sum()) < 0.6,
    sentence_lengths=lengths,
    sentence_counts=counts,
    id_hashes=np.array([hash_id(name) for name in ids], np.uint64),
    ids=Strings.of(ids),
    titles=Strings.of(ids),
    link_counts=np.full(documents, _LINKS),
    links=numbers.start + np.sort(links).ravel(),
    mention_starts=mentions,
    mention_stops=mentions + 1,
    mention_entities=rng.integers(_ENTITIES, size=len(mentions)),
  )


def store(folder: Path, tokenizer: Tokenizer, parts: Iterable[TokenizedDocuments]) -> Path:
  with files.new_folder(folder) as draft:
    writer = CorpusWriter(draft, tokenizer)
    writer.add_entities(Strings.of(f"Q{n}" for n in range(_ENTITIES)))
    for part in parts:
      writer.add(part)
    writer.finish({})
  return folder


def write_corpus(
  folder: Path, vocab_size: int, documents: int = 2000, sentences: int = 100
) -> Path:
  rng = np.random.default_rng(0)
  everything = random_documents(rng, vocab_size, range(documents), sentences, _TOKENS_A_MENTION)
  return store(folder, tokenizer_of(vocab_size), [everything])


def write_entity_vectors(folder: Path) -> Path:
  vectors = np.random.default_rng(0).standard_normal((_ENTITIES, 100), np.float32) / 10
  with files.new_folder(folder) as draft:
    write_vectors(draft, [f"Q{n}" for n in range(_ENTITIES)], vectors)
  return folder


def write_triplets(path: Path, vocab_size: int, count: int = 4096) -> Path:
  """Sentences of NLI's lengths, in the words of `write_corpus`."""
  rng = np.random.default_rng(0)

  def sentence(mean: int) -> str:
    return " ".join(f"w{n}" for n in rng.integers(_FIRST_WORD, vocab_size, 1 + rng.poisson(mean)))

  rows = (f"{sentence(18)},{sentence(8)},{sentence(9)}\n" for _ in range(count))
  path.write_text("sent0,sent1,hard_neg\n" + "".join(rows))
  return path
