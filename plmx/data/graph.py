"""The links between a corpus's documents, as one side of its held-out split may follow them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from plmx.data.chunks import Documents
from plmx.data.corpus import Corpus
from plmx.data.ragged import items_between
from plmx.data.random import shuffled

_EDGES_AT_ONCE = 10_000_000


class Links(NamedTuple):
  """Document n links to targets[bounds[n] : bounds[n + 1]], each once and never to itself."""

  bounds: Int[np.ndarray, "N+1"]
  targets: Int[np.ndarray, "E"]


def stored_links(corpus: Corpus) -> Links:
  """Its hyperlinks or citations."""
  return Links(corpus.link_bounds, corpus.links)


def random_links(corpus: Corpus) -> Links:
  """The control: as many links from each document as it really has, to random documents."""
  size, bounds = corpus.num_documents, corpus.link_bounds
  sources, places = items_between(bounds[:-1], bounds[1:])
  # The places in a shuffle of the others, so that no target comes twice.
  turns = sources * (size - 1) + places - bounds[sources]
  return Links(bounds, (sources + 1 + shuffled(0, turns, max(size - 1, 1))) % size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinkOptions:
  """The `data.link_*` settings."""

  links_of: Callable[[Corpus], Links] = stored_links
  diversity: bool = True
  anchored: bool = True
  thirds: bool = True
  cap: bool = False


class Graph:
  """Training never reaches a held-out document, nor counts its links.

  Held-out documents may reach any other: in a large corpus they hardly ever link to each other.
  """

  def __init__(self, documents: Documents, links: Links) -> None:
    size = documents.corpus.num_documents
    self.pool = np.arange(size) if documents.is_held_out else documents.numbers
    self._links, self._in_pool = links, np.isin(np.arange(size), self.pool)
    self.in_degrees, self.has_links = np.zeros(size, np.int64), np.zeros(size, bool)
    for sources in np.array_split(self.pool, len(links.targets) // _EDGES_AT_ONCE + 1):
      rows, targets = self.edges(sources)
      np.add.at(self.in_degrees, targets, 1)
      self.has_links[sources[rows]] = True

  def edges(
    self, sources: Int[np.ndarray, "B"]
  ) -> tuple[Int[np.ndarray, "E"], Int[np.ndarray, "E"]]:
    """For each link from these documents: which of them it is from, and its target."""
    rows, places = items_between(self._links.bounds[sources], self._links.bounds[sources + 1])
    targets = self._links.targets[places]
    is_open: Bool[np.ndarray, "E"] = self._in_pool[targets]
    return rows[is_open], targets[is_open]
