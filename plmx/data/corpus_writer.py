"""Writes the corpus store, a batch of documents at a time."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike, DTypeLike

from plmx import files
from plmx.data import corpus
from plmx.data.tokenizer import Tokenizer
from plmx.errors import Error


class TokenMention(NamedTuple):
  start: int
  stop: int
  entity: str


class TokenizedDocument(NamedTuple):
  id: str
  title: str
  tokens: Int[np.ndarray, "T"]
  word_starts: Bool[np.ndarray, "T"]
  sentence_lengths: Int[np.ndarray, "S"]
  links: Sequence[str]
  mentions: Sequence[TokenMention]


class _Column:
  """A .npy file that grows. NumPy leaves room in the header to fill in the length later."""

  def __init__(self, path: Path, dtype: DTypeLike) -> None:
    self.path, self.dtype, self.length = path, np.dtype(dtype), 0
    self._last, self._digest = 0, hashlib.sha256()
    path.touch()
    self._write_header()

  def _write_header(self) -> None:
    with open(self.path, "r+b") as file:
      header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.length,)}
      np.lib.format.write_array_header_1_0(file, header)

  def append(self, values: ArrayLike) -> None:
    array = np.asarray(values, self.dtype)
    with open(self.path, "ab") as file:
      file.write(array.tobytes())
    self._digest.update(array.tobytes())
    self.length += len(array)

  def append_bounds(self, lengths: ArrayLike) -> None:
    """Adds the ends of items of these lengths, after a leading 0."""
    ends = self._last + np.cumsum(
      [*([] if self.length else [0]), *np.asarray(lengths)], dtype=np.int64
    )
    self.append(ends)
    self._last = int(ends[-1]) if len(ends) else self._last

  def finish(self) -> dict[str, Any]:
    self._write_header()
    return {"dtype": self.dtype.name, "length": self.length, "sha256": self._digest.hexdigest()}


class CorpusWriter:
  def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
    self._folder, self._tokenizer = folder, tokenizer
    dtypes = {
      "tokens": "<u2" if tokenizer.vocab_size <= 2**16 else "<i4",
      "word_starts": "?",
      **dict.fromkeys(("id_hashes", "link_hashes"), "<u8"),
      **dict.fromkeys(("links", "mention_entities"), "<i4"),
      **dict.fromkeys(("ids", "titles", "entities"), "u1"),
      **dict.fromkeys(("ids_bounds", "titles_bounds", "entities_bounds"), "<i8"),
      **dict.fromkeys(("sentence_bounds", "document_bounds", "link_bounds"), "<i8"),
      **dict.fromkeys(("link_hash_bounds", "mention_starts", "mention_stops"), "<i8"),
    }
    self._columns = {name: _Column(folder / f"{name}.npy", dtype) for name, dtype in dtypes.items()}
    self._entities: dict[str, int] = {}

  def _append_strings(self, name: str, strings: Sequence[str]) -> None:
    encoded = [string.encode() for string in strings]
    self._columns[name].append(np.frombuffer(b"".join(encoded), np.uint8))
    self._columns[f"{name}_bounds"].append_bounds([len(item) for item in encoded])

  def add(self, documents: Sequence[TokenizedDocument]) -> None:
    if not documents:
      return
    columns = self._columns
    offsets = columns["tokens"].length + np.cumsum([0, *(len(d.tokens) for d in documents)])
    mentions = [(at, m) for at, d in zip(offsets, documents, strict=False) for m in d.mentions]
    columns["mention_starts"].append([at + m.start for at, m in mentions])
    columns["mention_stops"].append([at + m.stop for at, m in mentions])
    columns["mention_entities"].append(
      [self._entities.setdefault(m.entity, len(self._entities)) for _, m in mentions]
    )
    columns["tokens"].append(np.concatenate([d.tokens for d in documents]))
    columns["word_starts"].append(np.concatenate([d.word_starts for d in documents]))
    columns["sentence_bounds"].append_bounds(
      np.concatenate([d.sentence_lengths for d in documents])
    )
    columns["document_bounds"].append_bounds([len(d.sentence_lengths) for d in documents])
    columns["id_hashes"].append([corpus.hash_id(d.id) for d in documents])
    columns["link_hashes"].append([corpus.hash_id(link) for d in documents for link in d.links])
    columns["link_hash_bounds"].append_bounds([len(d.links) for d in documents])
    self._append_strings("ids", [d.id for d in documents])
    self._append_strings("titles", [d.title for d in documents])

  def _read(self, name: str) -> np.ndarray:
    self._columns[name].finish()
    return np.load(self._columns[name].path)

  def _resolve_links(self) -> int:
    """Turns the ids linked to into document numbers, and returns how many lead nowhere."""
    hashes, targets, bounds = map(self._read, ("id_hashes", "link_hashes", "link_hash_bounds"))
    order = np.argsort(hashes, kind="stable")
    repeated = order[1:][np.diff(hashes[order]) == 0]
    if len(targets) and len(repeated):
      name = corpus.Strings(self._read("ids"), self._read("ids_bounds"))[repeated[0]]
      raise Error(
        f"Several documents have the id {name!r}, so links to it are ambiguous. Make ids unique."
      )
    documents = order[np.minimum(np.searchsorted(hashes[order], targets), len(order) - 1)]
    found = hashes[documents] == targets
    self._columns["links"].append(documents[found])
    self._columns["link_bounds"].append(np.concatenate([[0], np.cumsum(found)])[bounds])
    for name in ("link_hashes", "link_hash_bounds"):
      self._columns.pop(name).path.unlink()
    return int((~found).sum())

  def finish(self, notes: Mapping[str, Any]) -> dict[str, Any]:
    """Writes the manifest and returns its summary: the counts, then the caller's `notes`."""
    dangling = self._resolve_links()
    self._append_strings("entities", list(self._entities))
    columns, tokenizer = self._columns, self._tokenizer
    summary = {
      "documents": columns["id_hashes"].length,
      "sentences": columns["sentence_bounds"].length - 1,
      "tokens": columns["tokens"].length,
      "links": columns["links"].length,
      "dangling_links": dangling,
      "mentions": columns["mention_starts"].length,
      "vocab_size": tokenizer.vocab_size,
      **notes,
    }
    tokenizer.save(self._folder)
    manifest = {
      "format": corpus.FORMAT,
      "format_version": corpus.FORMAT_VERSION,
      "summary": summary,
      "tokenizer": {"fingerprint": tokenizer.fingerprint},
      "columns": {name: column.finish() for name, column in sorted(columns.items())},
    }
    files.write_json(self._folder / corpus.MANIFEST, manifest)
    return summary
