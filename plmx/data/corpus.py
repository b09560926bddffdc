"""The corpus store: text tokenized once, as memory-mapped .npy columns. See docs/data.md."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Integer, UInt8, UInt64

from plmx import files
from plmx.data.column import ColumnFile, batches
from plmx.data.corpus_index import CorpusIndex, is_large
from plmx.data.overlap import Ranges, sketches
from plmx.data.tokenizers import Tokenizer
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.errors import Error

FORMAT, FORMAT_VERSION = "corpus", 1
MANIFEST = "manifest.json"
_MOST_HELD_OUT = 2000
_WAY_OUT = "Copy or prepare the corpus again."


def hash_id(document_id: str) -> int:
  return int.from_bytes(hashlib.blake2b(document_id.encode(), digest_size=8).digest(), "little")


def is_corpus(path: files.PathLike) -> bool:
  return Path(path, MANIFEST).is_file() and any(Path(path).glob("*.npy"))


def with_checksum(manifest: dict[str, Any]) -> dict[str, Any]:
  content = {key: value for key, value in manifest.items() if key != "sha256"}
  return content | {"sha256": hashlib.sha256(files.to_json(content).encode()).hexdigest()}


def tokenizer_hashes(folder: Path) -> dict[str, str]:
  paths = filter(Path.exists, (folder / "tokenizer.json", folder / "tokenizer_config.json"))
  return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@dataclasses.dataclass(frozen=True)
class Strings:
  """A column of strings, as their UTF-8 bytes end to end."""

  utf8: UInt8[np.ndarray, "bytes"]
  bounds: Int[np.ndarray, "bounds"]

  @classmethod
  def of(cls, strings: Iterable[str]) -> "Strings":
    encoded = [string.encode() for string in strings]
    return cls(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)]))

  def __len__(self) -> int:
    return len(self.bounds) - 1

  def __getitem__(self, index: int) -> str:
    return self.utf8[self.bounds[index] : self.bounds[index + 1]].tobytes().decode()

  def __iter__(self) -> Iterator[str]:
    utf8 = self.utf8[:].tobytes()
    return (utf8[start:stop].decode() for start, stop in itertools.pairwise(self.bounds))


class Corpus:
  """A prepared corpus. In each `*_bounds` column, item n runs from bounds[n] to bounds[n + 1].

  Each array is really a `Column`. Indexing or searching one reads and checks only the blocks that
  are needed, and any other use reads and checks all of it.
  """

  def __init__(self, path: files.PathLike) -> None:
    self.path = Path(path)
    self.name = str(path)  # What messages call it: for a cached corpus, its raw files.
    self.manifest = files.read_versioned(self.path / MANIFEST, FORMAT, FORMAT_VERSION)
    if self.manifest != with_checksum(self.manifest):
      raise Error(f"{self.path / MANIFEST} is damaged. {_WAY_OUT}")
    self.index = CorpusIndex(self.path, self.fingerprint, is_large(self.manifest["columns"]))
    self.tokens: Integer[np.ndarray, "T"] = self._column("tokens")
    self.word_starts: Bool[np.ndarray, "T"] = self._column("word_starts")
    self.sentence_bounds: Int[np.ndarray, "bounds"] = self._column("sentence_bounds")  # In tokens.
    self.document_bounds: Int[np.ndarray, "bounds"] = self._column(
      "document_bounds"
    )  # In sentences.
    self.id_hashes: UInt64[np.ndarray, "N"] = self._column("id_hashes")
    self.link_bounds: Int[np.ndarray, "bounds"] = self._column("link_bounds")
    self.links: Int[np.ndarray, "E"] = self._column("links")  # The documents linked to.
    self.mention_starts: Int[np.ndarray, "M"] = self._column("mention_starts")  # In tokens; sorted.
    self.mention_stops: Int[np.ndarray, "M"] = self._column("mention_stops")
    self.mention_entities: Int[np.ndarray, "M"] = self._column("mention_entities")
    self.ids, self.titles, self.entities = (
      Strings(self._column(name), self._column(f"{name}_bounds"))
      for name in ("ids", "titles", "entities")
    )

  def _column(self, name: str) -> Any:
    about = self.manifest["columns"][name]
    return self.index.column(ColumnFile(self.path / f"{name}.npy", **about, way_out=_WAY_OUT))

  @property
  def num_documents(self) -> int:
    return len(self.id_hashes)

  @functools.cached_property
  def token_bounds(self) -> Int[np.ndarray, "bounds"]:
    """Each document's range of tokens."""
    runs = batches(len(self.document_bounds))
    bounds = (self.sentence_bounds[self.document_bounds[run]] for run in runs)
    return self.index.array("token_bounds", [], lambda: bounds)

  def all_but(self, documents: Int[np.ndarray, "M"]) -> Int[np.ndarray, "N"]:
    """The numbers of the other documents, ascending."""
    others = (run[~np.isin(run, documents)] for run in batches(self.num_documents))
    return self.index.array("documents", [documents], lambda: others)

  @functools.cached_property
  def all_documents(self) -> Int[np.ndarray, "N"]:
    return self.all_but(np.zeros(0, np.int64))

  @functools.cached_property
  def tokenizer(self) -> Tokenizer:
    tokenizer, stored = load_tokenizer(self.path), self.manifest["tokenizer"]
    found = {"fingerprint": tokenizer.ids_fingerprint, "files": tokenizer_hashes(self.path)}
    if any(found[key] != stored[key] for key in found):
      raise Error(
        f"The tokenizer files in {self.path} are not those it was prepared with. Restore them, or "
        "prepare the corpus again."
      )
    return tokenizer

  @property
  def fingerprint(self) -> str:
    """A hash of the content, which is the same wherever the corpus lies."""
    return hashlib.sha256(json.dumps(self.manifest["columns"], sort_keys=True).encode()).hexdigest()

  def texts(self, documents: Int[np.ndarray, "N"]) -> Ranges:
    return Ranges(self.tokens, self.token_bounds[documents], self.token_bounds[documents + 1])

  def split(self, fraction: float) -> tuple[Int[np.ndarray, "train"], Int[np.ndarray, "held_out"]]:
    """The documents to train on, and those held out: the ones whose ids hash lowest.

    Among documents that share an id the text decides, so that their order still does not matter.
    """
    count = min(max(round(fraction * self.num_documents), 2), _MOST_HELD_OUT, self.num_documents)
    held_out = self.index.array("held_out", [count], lambda: [self._lowest(count)])[:]
    return self.all_but(held_out), held_out

  def _lowest(self, count: int) -> Int[np.ndarray, "N"]:
    lowest = np.zeros(0, np.int64)
    for run in batches(self.num_documents):
      rivals = np.concatenate([lowest, run])
      hashes = self.id_hashes[rivals]
      rank = min(count, len(rivals)) - 1
      last = np.partition(hashes, rank)[rank]
      below, tied = rivals[hashes < last], rivals[hashes == last]
      order = np.argsort(sketches(self.texts(tied)), kind="stable")
      lowest = np.sort(np.concatenate([below, tied[order[: count - len(below)]]]))
    return lowest
