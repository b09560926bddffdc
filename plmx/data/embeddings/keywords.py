"""BM25 by tantivy, the search that an embedder has to beat. Its index lies on the disk."""

import tempfile
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import regex

from plmx.data.embeddings.ranking import Hits

# Scripts whose words are not between spaces, or carry their particles with them.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}"
_RUNS = regex.compile(rf"([{_UNSPACED}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+)", regex.V1)
_INDEXING_BYTES = 50_000_000


def terms(text: str) -> str:
  """Lower-cased words, and in those scripts each pair of characters, as in Lucene."""
  found = []
  for run, word in _RUNS.findall(unicodedata.normalize("NFKC", text).lower()):
    found += [word] if word else [run[n : n + 2] for n in range(max(len(run) - 1, 1))]
  return " ".join(found)


def search(queries: Sequence[str], documents: Iterable[str], depth: int) -> list[Hits]:
  """With k1 = 1.2 and b = 0.75. English words are stemmed."""
  import tantivy

  schema = tantivy.SchemaBuilder()
  schema.add_text_field("text", tokenizer_name="en_stem", index_option="freq")
  schema.add_integer_field("number", fast=True)
  with tempfile.TemporaryDirectory() as folder:
    index = tantivy.Index(schema.build(), folder)
    writer = index.writer(_INDEXING_BYTES, num_threads=1)
    for number, text in enumerate(documents):
      writer.add_document(tantivy.Document(number=number, text=terms(text)))
    writer.commit()
    writer.wait_merging_threads()
    index.reload()
    searcher, found = index.searcher(), []
    for query in queries:
      hits = searcher.search(index.parse_query(terms(query), ["text"]), depth, count=False).hits
      numbers = searcher.fast_field_values("number", [address for _, address in hits])
      found.append(Hits(np.array(numbers, int), np.array([score for score, _ in hits])))
    return found
