"""A knowledge graph's triples, from tables or from OpenKE's files."""

import dataclasses
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from plmx.data import tables
from plmx.data.tables.binary import is_dataset
from plmx.data.tables.values import as_count, tidy
from plmx.data.text_files import Source
from plmx.errors import Error
from plmx.files import PathLike

if TYPE_CHECKING:
  import pyarrow as pa

Columns = Sequence["pa.ChunkedArray"]  # The names of heads, relations and tails.
Triples = Int[np.ndarray, "N 3"]  # The numbers of head, relation and tail.
Named = tuple[str, Sequence[str]]  # A triple's place, and its three names.

_SPLITS = {"train": "train(ing)?", "valid": "valid(ation)?|val|dev", "test": "test"}
_FIELDS = {
  "head": ("headentity", "subject", "source", "h", "s"),
  "relation": ("predicate", "property", "r", "p"),
  "tail": ("tailentity", "object", "target", "t", "o"),
}
_OPENKE_FIELDS = {name: _FIELDS[name] for name in ("head", "tail", "relation")}
_NUMBERING = {"name": ("entity",), "number": ("id",)}


@dataclasses.dataclass(frozen=True)
class Graph:
  entities: Sequence[str]
  relations: Sequence[str]
  splits: Mapping[str, Triples]

  @property
  def known(self) -> Triples:
    return np.concatenate(list(self.splits.values()))

  @property
  def fingerprint(self) -> str:
    digest = hashlib.sha256("\n".join([*self.entities, *self.relations]).encode())
    for name, triples in sorted(self.splits.items()):
      digest.update(name.encode() + triples.astype(np.int32).tobytes())
    return digest.hexdigest()


def file_called(folder: Path, pattern: str) -> Path | None:
  """The one file whose name, before its endings, is `pattern`."""
  names = re.compile(rf"({pattern})(\..*)?", re.IGNORECASE)
  found = sorted(path for path in folder.iterdir() if names.fullmatch(path.name))
  found = [path for path in found if path.is_file() or is_dataset(path)]
  if len(found) > 1:
    raise Error(f"{folder} has both {found[0].name} and {found[1].name}. Move one away.")
  return found[0] if found else None


def find_files(path: PathLike) -> dict[str, Path]:
  """A folder's files by split. One file is the training file."""
  path = Path(path).expanduser()
  if not path.is_dir() or is_dataset(path):
    return {"train": path}
  found = {split: file_called(path, f"({words})(2id)?") for split, words in _SPLITS.items()}
  if not found["train"]:
    raise Error(f"{path} has no train.txt or train2id.txt. Give the folder of a graph's triples.")
  return {split: file for split, file in found.items() if file}


def _numbers_below(cells: "pa.ChunkedArray", bound: int) -> Int[np.ndarray, "N"] | None:
  import pyarrow.compute as pc

  if not pc.all(pc.match_substring_regex(cells, "^[0-9]{1,18}$")).as_py():
    return None
  numbers = cells.cast("int64").to_numpy()
  return numbers if numbers.max() < bound else None


def read_numbering(path: PathLike, encoding: str | None) -> list[str]:
  """The names of a file such as OpenKE's entity2id.txt, in the order of their numbers."""
  from plmx.data.tables import bulk

  source, found = Source(path, encoding), dict[int, str]()
  if columns := bulk.read_columns(source, _NUMBERING):
    numbers = _numbers_below(columns[1], len(columns[1]))
    if numbers is not None and np.bincount(numbers).max() == 1:
      found = dict(zip(numbers.tolist(), columns[0].to_pylist(), strict=True))
  if not found:
    for place, (name, number) in tables.read_fields(source, _NUMBERING):
      if as_count(number) < 0 or found.setdefault(int(number), name) is not name:
        raise Error(f"{place}: {number} is no number, or is used twice. Correct it.")
  if max(found, default=-1) >= len(found) or len(set(found.values())) < len(found):
    raise Error(f"{path} must number distinct names from 0, without a gap. Copy it again.")
  return [found[number] for number in range(len(found))]


def _openke_names(source: Source) -> list[list[str]] | None:
  """The entities and the relations, if `source` has their numbers in OpenKE's way."""
  path, lists = Path(source.path), []
  if not re.match(r"[^.]*2id(\.|$)", path.name):
    return None
  for name in ("entity2id", "relation2id"):
    if not (file := file_called(path.parent, name)):
      raise Error(f"{path} holds numbers, but there is no {name}.txt beside it. Copy that too.")
    lists.append(read_numbering(file, source.encoding))
  return lists


def _read_openke(source: Source, entities: list[str], relations: list[str]) -> Iterator[Named]:
  for place, cells in tables.read_fields(source, _OPENKE_FIELDS):
    head, tail, relation = map(as_count, cells)
    are_entities = 0 <= head < len(entities) and 0 <= tail < len(entities)
    if not are_entities or not 0 <= relation < len(relations):
      raise Error(
        f"{place}: {' '.join(cells)} is not the numbers of a head, a tail and a relation, of "
        f"which there are {len(entities):,} and {len(relations):,}. Correct it."
      )
    yield place, (entities[head], relations[relation], entities[tail])


def _tidy(name: str) -> str:
  return tidy(name).replace("\xa0", " ")


def _row_by_row(source: Source, names: list[list[str]] | None) -> Iterator[Named]:
  if names:
    return _read_openke(source, *names)
  return ((place, list(map(_tidy, cells))) for place, cells in tables.read_fields(source, _FIELDS))


def read_triples(path: PathLike, encoding: str | None = None) -> Iterator[Named]:
  source = Source(path, encoding)
  return _row_by_row(source, _openke_names(source))


def _strings(names: Sequence[str]) -> "pa.ChunkedArray":
  import pyarrow as pa

  return pa.chunked_array([names], pa.large_string())


def _columns_of(triples: Iterable[Sequence[str]]) -> Columns:
  columns: list[list[str]] = [[], [], []]
  for triple in triples:
    for column, name in zip(columns, triple, strict=True):
      column.append(sys.intern(name))
  return list(map(_strings, columns))


def _in_bulk(source: Source, names: list[list[str]] | None) -> Columns | None:
  import pyarrow.compute as pc

  from plmx.data.tables import bulk

  if not (columns := bulk.read_columns(source, _OPENKE_FIELDS if names else _FIELDS)):
    return None
  if not names:
    return [
      cells
      if pc.all(pc.string_is_ascii(cells)).as_py()
      else _strings(list(map(_tidy, cells.to_pylist())))
      for cells in columns
    ]
  (entities, relations), (heads, tails, kinds), found = map(_strings, names), columns, []
  for known, cells in ((entities, heads), (relations, kinds), (entities, tails)):
    if (numbers := _numbers_below(cells, len(known))) is None:
      return None
    found.append(known.take(numbers))
  return found


def _numbered(parts: Sequence["pa.ChunkedArray"]) -> tuple[Int[np.ndarray, "N"], "pa.Array"]:
  """The number of each cell of all the `parts`, and the names that these stand for."""
  import pyarrow as pa

  cells = pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.large_string())
  encoded = cells.dictionary_encode().combine_chunks()
  return encoded.indices.to_numpy(), encoded.dictionary


def _graph_of(splits: Mapping[str, Columns]) -> Graph:
  """Names are numbered as they first appear, a triple's head before its tail."""
  heads, kinds, tails = zip(*splits.values(), strict=True)
  kind_numbers, relations = _numbered(kinds)
  numbers, entities = _numbered(heads + tails)
  ends, first = numbers.reshape(2, -1).T.ravel(), np.full(len(entities), len(numbers))
  np.minimum.at(first, ends, np.arange(len(ends)))
  order, places = np.argsort(first), np.empty(len(first), np.int32)
  places[order] = np.arange(len(order))
  triples = np.stack([places[ends[::2]], kind_numbers, places[ends[1::2]]], axis=1)
  parts = np.split(triples, np.cumsum(list(map(len, heads)))[:-1])
  names = entities.take(order).to_pylist(), relations.to_pylist()
  return Graph(*names, dict(zip(splits, parts, strict=True)))


def build_graph(splits: Mapping[str, Iterable[Named]]) -> Graph:
  return _graph_of({split: _columns_of(row for _, row in rows) for split, rows in splits.items()})


def read_graph(paths: Mapping[str, PathLike], encoding: str | None = None) -> Graph:
  """The same as `build_graph` gives for `read_triples` of each file."""
  import pyarrow as pa

  splits = {}
  for split, path in paths.items():
    source = Source(path, encoding)
    names = _openke_names(source)
    splits[split] = _in_bulk(source, names) or _columns_of(r for _, r in _row_by_row(source, names))
  graph = _graph_of(splits)
  splits.clear()
  pa.default_memory_pool().release_unused()
  return graph
