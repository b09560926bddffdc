"""Writes the corpus store, a batch of documents at a time."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64
from numpy.typing import DTypeLike

from plmx import files
from plmx.data import corpus, corpus_index
from plmx.data.column import ColumnWriter
from plmx.data.tokenizers import Tokenizer

_NONE = np.zeros(0, np.int64)


class TokenizedDocuments(NamedTuple):
  """N documents, end to end. Each `*_counts` says how many items each has."""

  tokens: Int[np.ndarray, "T"]
  word_starts: Bool[np.ndarray, "T"]
  sentence_lengths: Int[np.ndarray, "S"]
  sentence_counts: Int[np.ndarray, "N"]
  id_hashes: UInt64[np.ndarray, "N"]
  ids: corpus.Strings
  titles: corpus.Strings
  link_counts: Int[np.ndarray, "N"]
  links: Int[np.ndarray, "E"] = _NONE  # Numbers in the whole corpus.
  mention_starts: Int[np.ndarray, "M"] = _NONE  # In `tokens`.
  mention_stops: Int[np.ndarray, "M"] = _NONE
  mention_entities: Int[np.ndarray, "M"] = _NONE


class _Column(ColumnWriter):
  def __init__(self, path: Path, dtype: DTypeLike) -> None:
    super().__init__(path, dtype)
    self._last = 0
    if path.stem.endswith("_bounds"):
      self.append([0])

  def append_bounds(self, lengths: Int[np.ndarray, "N"]) -> None:
    """Adds the ends of items of these lengths."""
    self.append(self._last + np.cumsum(lengths, dtype=np.int64))
    self._last += int(lengths.sum())


def _write_manifest(folder: Path, manifest: dict[str, Any], new: Iterable[_Column]) -> None:
  if corpus_index.is_large(manifest["columns"]):  # So that no start has to read it all.
    for column in new:
      corpus_index.store_checksums(folder / corpus_index.FOLDER, column)
  files.write_json(folder / corpus.MANIFEST, corpus.with_checksum(manifest))


class CorpusWriter:
  def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
    self._folder, self._tokenizer = folder, tokenizer
    dtypes = {
      "tokens": "<u2" if tokenizer.vocab_size <= 2**16 else "<i4",
      "word_starts": "?",
      "id_hashes": "<u8",
      **dict.fromkeys(("links", "mention_entities"), "<i4"),
      **dict.fromkeys(("ids", "titles", "entities"), "u1"),
      **dict.fromkeys(("ids_bounds", "titles_bounds", "entities_bounds"), "<i8"),
      **dict.fromkeys(("sentence_bounds", "document_bounds", "link_bounds"), "<i8"),
      **dict.fromkeys(("mention_starts", "mention_stops"), "<i8"),
    }
    self._columns = {name: _Column(folder / f"{name}.npy", dtype) for name, dtype in dtypes.items()}
    self._unknown = np.zeros(2, np.int64)  # How many tokens are unknown, and of how many.

  def _append_strings(self, name: str, strings: corpus.Strings) -> None:
    self._columns[name].append(strings.utf8)
    self._columns[f"{name}_bounds"].append_bounds(np.diff(strings.bounds))

  def add_entities(self, names: corpus.Strings) -> None:
    self._append_strings("entities", names)

  def add(self, documents: TokenizedDocuments) -> None:
    columns = self._columns
    for name in ("mention_starts", "mention_stops"):
      columns[name].append(columns["tokens"].length + getattr(documents, name))
    for name in ("tokens", "word_starts", "id_hashes", "links", "mention_entities"):
      columns[name].append(getattr(documents, name))
    columns["sentence_bounds"].append_bounds(documents.sentence_lengths)
    columns["document_bounds"].append_bounds(documents.sentence_counts)
    columns["link_bounds"].append_bounds(documents.link_counts)
    self._append_strings("ids", documents.ids)
    self._append_strings("titles", documents.titles)
    self._unknown += self._tokenizer.count_unknown(documents.tokens)

  def finish(self, notes: Mapping[str, Any]) -> dict[str, Any]:
    """Writes the manifest and returns its summary: the counts, then the caller's `notes`."""
    columns, tokenizer = self._columns, self._tokenizer
    summary = {
      "documents": columns["id_hashes"].length,
      "sentences": columns["sentence_bounds"].length - 1,
      "tokens": columns["tokens"].length,
      "links": columns["links"].length,
      "mentions": columns["mention_starts"].length,
      "entities": columns["entities_bounds"].length - 1,
      "vocab_size": tokenizer.vocab_size,
      "unknown_rate": float(self._unknown[0] / max(self._unknown[1], 1)),
      **notes,
    }
    tokenizer.save(self._folder)
    manifest = {
      "format": corpus.FORMAT,
      "format_version": corpus.FORMAT_VERSION,
      "summary": summary,
      "tokenizer": {
        "fingerprint": tokenizer.ids_fingerprint,
        "files": corpus.tokenizer_hashes(self._folder),
      },
      "columns": {name: column.finish() for name, column in sorted(columns.items())},
    }
    _write_manifest(self._folder, manifest, columns.values())
    return summary


def replace_links(
  draft: Path, links: Int[np.ndarray, "E"], counts: Int[np.ndarray, "N"]
) -> dict[str, Any]:
  """Gives a corpus that is not yet in use another graph, and returns its new summary."""
  manifest = files.read_json(draft / corpus.MANIFEST)
  targets, bounds = _Column(draft / "links.npy", "<i4"), _Column(draft / "link_bounds.npy", "<i8")
  targets.append(links)
  bounds.append_bounds(counts)
  manifest["columns"] |= {"links": targets.finish(), "link_bounds": bounds.finish()}
  summary = manifest["summary"]
  if summary["links"]:
    summary["dropped"]["links_of_the_source"] = summary["links"]
  summary["links"] = len(links)
  _write_manifest(draft, manifest, [targets, bounds])
  return summary
