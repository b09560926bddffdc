"""LinkBERT's pairs (arXiv 2203.15827): B follows A, is random, or is from a page that A links to.

The authors released no pretraining code. Where their paper is silent, this follows BERT.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from plmx import log
from plmx.config.defaults import Config
from plmx.data.column import batches
from plmx.data.corpus import Corpus, hash_id
from plmx.data.corpus_index import Parts
from plmx.data.pretraining import pairs
from plmx.data.pretraining.chunks import Chunks, Documents, Offsets, fill_within
from plmx.data.ragged import items_between
from plmx.data.random import RowRandom, shuffled
from plmx.errors import Error

_NEIGHBOURS = 5  # By TF-IDF, as in the paper.
_LINKED = 2  # The label.
_RANDOM_TRIES = 32  # To find a document that is not linked. A page that links to all has none.
Numbers = Int[np.ndarray, "_"]


class Links(NamedTuple):
  """Document n links to targets[bounds[n] : bounds[n + 1]], each once and never to itself."""

  bounds: Int[np.ndarray, "bounds"]
  targets: Int[np.ndarray, "E"]

  def runs(self) -> Iterator[tuple[Numbers, Numbers]]:
    """Every link's source and its place in `targets`, as many at a time as fit in memory."""
    for places in batches(len(self.targets)):
      yield np.searchsorted(self.bounds, places, side="right") - 1, places


def stored_links(corpus: Corpus) -> Links:
  """Its hyperlinks or citations."""
  return Links(corpus.link_bounds, corpus.links)


def random_links(corpus: Corpus) -> Links:
  """The control: as many links from each document as it really has, to random documents."""
  size, bounds = corpus.num_documents, corpus.link_bounds

  def targets() -> Iterator[Numbers]:
    for sources, places in stored_links(corpus).runs():
      # The places in a shuffle of the others, so that no target comes twice.
      turns = sources * (size - 1) + places - bounds[sources]
      yield (sources + 1 + shuffled(0, turns, max(size - 1, 1))) % size

  return Links(bounds, corpus.index.array("random_links", [], targets))


def tfidf_links(corpus: Corpus, exact: bool = False) -> Links:
  """Each document's nearest by TF-IDF."""

  def build() -> Parts:
    from plmx.data.pretraining import tfidf  # SciPy is slow to import.

    log.info(f"Linking each document of {corpus.name} to its {_NEIGHBOURS} nearest by TF-IDF.")
    targets, counts = tfidf.neighbours(corpus, _NEIGHBOURS, exact)
    yield {"bounds": np.concatenate([[0], np.cumsum(counts)]), "targets": targets}

  return Links(**corpus.index.arrays("tfidf", [_NEIGHBOURS, exact], build, is_slow=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinkOptions:
  """The `data.link_*` settings."""

  links_of: Callable[[Corpus], Links] = stored_links
  diversity: bool = True
  anchored: bool = True
  thirds: bool = True
  cap: bool = False


class LinkGraph:
  """Training never reaches a held-out document, nor counts its links.

  Held-out documents may reach any other: in a large corpus they hardly ever link to each other.
  """

  def __init__(self, documents: Documents, links: Links) -> None:
    corpus, self.links = documents.corpus, links
    pool = Documents(corpus, corpus.all_documents) if documents.is_held_out else documents

    def build() -> Parts:
      in_pool, has_links = np.zeros((2, corpus.num_documents), bool)
      in_degrees = np.zeros(corpus.num_documents, np.int32)
      for numbers in pool.runs():
        in_pool[numbers] = True
      for sources, places in links.runs():
        targets = links.targets[places]
        is_open = in_pool[sources] & in_pool[targets]
        np.add.at(in_degrees, targets[is_open], np.int32(1))
        has_links[sources[is_open]] = True
      yield {"in_pool": in_pool, "in_degrees": in_degrees, "has_links": has_links}
      yield {"count": in_degrees.sum(dtype=np.int64, keepdims=True)}

    stored = corpus.index.arrays("graph", [pool.numbers, *links], build)
    self.pool, self._in_pool = pool.numbers, stored["in_pool"]
    self.in_degrees, self.has_links = stored["in_degrees"], stored["has_links"]
    self.num_links = int(stored["count"][0])

  def edges(
    self, sources: Int[np.ndarray, "B"]
  ) -> tuple[Int[np.ndarray, "E"], Int[np.ndarray, "E"]]:
    """For each link from these documents: which of them it is from, and its target."""
    rows, places = items_between(self.links.bounds[sources], self.links.bounds[sources + 1])
    targets = self.links.targets[places]
    is_open: Bool[np.ndarray, "E"] = self._in_pool[targets]
    return rows[is_open], targets[is_open]


class LinkedPairs(pairs.NextSentencePairs):
  label_names = ("contiguous", "random", "linked")

  def __init__(
    self, documents: Documents, max_tokens: int, short_rate: float, links: LinkOptions
  ) -> None:
    super().__init__(documents, max_tokens, short_rate)
    self.links, self.graph = links, LinkGraph(documents, links.links_of(documents.corpus))

  @classmethod
  def options_from(cls, data: Config) -> dict[str, Any]:
    graphs: dict[str, Callable[[Corpus], Links]] = {
      "corpus": stored_links,
      "tfidf": functools.partial(tfidf_links, exact=data.link_exact),
      "random": random_links,
    }
    links = LinkOptions(
      links_of=functools.cache(graphs[data.link_graph]),  # Training and evaluation share them.
      diversity=data.link_diversity,
      anchored=data.link_scope == "segment" and data.link_graph == "corpus",
      thirds=data.link_thirds,
      cap=data.link_cap,
    )
    return {"links": links}

  @functools.cached_property
  def coverage(self) -> float:
    """The share of rows whose document has a link to follow."""
    corpus, has_links = self.documents.corpus, self.graph.has_links

    def counts() -> Iterator[Numbers]:
      for chunks in self.chunks.runs():
        own = np.searchsorted(corpus.token_bounds, chunks.starts, "right") - 1
        yield has_links[own].sum(keepdims=True)

    stored = corpus.index.array("coverage", [has_links, *self.chunks.arrays], counts)
    return stored.sum() / len(self.chunks)

  @classmethod
  def check_corpora(cls, schemes: Sequence["LinkedPairs"]) -> None:
    if not any(scheme.coverage for scheme in schemes):
      names = ", ".join(scheme.documents.corpus.name for scheme in schemes)
      raise Error(
        f"data.pairs is linked, but no training document of {names} links to another. Link similar "
        "documents by TF-IDF with data.link_graph=tfidf, or set data.pairs=next_sentence."
      )
    for scheme in schemes:
      log.info(
        f"Links in {scheme.documents.corpus.name}: {scheme.graph.num_links:,} between "
        f"training documents; {scheme.coverage:.0%} of the rows have one to follow."
      )

  def choose_partners(
    self, own: Numbers, first: Chunks, can_follow: Bool[np.ndarray, "B"], random: RowRandom
  ) -> tuple[Numbers, Numbers]:
    """A label that a row cannot have is left out of its draw, so no row is mislabelled."""
    restores = self.links.thirds and self.coverage >= 1 / 3
    linked = 1 / (3 * self.coverage) if restores else 1 / 3
    other = max((1 - linked) / 2, 1e-9)
    odds = np.stack(
      [other * can_follow, np.full(len(own), other), linked * self.graph.has_links[own]]
    )
    labels = (random.uniform("relation") * odds.sum(0) >= np.cumsum(odds, axis=0)[:-1]).sum(0)
    rows, targets = self.graph.edges(own)
    others = self._unlinked(own, rows, targets, random)
    is_wanted = labels[rows] == _LINKED
    others[labels == _LINKED] = self._linked(first, rows[is_wanted], targets[is_wanted], random)
    return labels, others

  def _unlinked(self, own: Numbers, rows: Numbers, targets: Numbers, random: RowRandom) -> Numbers:
    pool, size = self.graph.pool, self.documents.corpus.num_documents
    places = random.below("other document", len(pool) - 1, _RANDOM_TRIES)
    tries = pool[places + (places >= np.searchsorted(pool, own)[:, None])]
    is_linked = np.isin(np.arange(len(own))[:, None] * size + tries, rows * size + targets)
    return tries[np.arange(len(own)), is_linked.argmin(1)]

  def _linked(self, first: Chunks, rows: Numbers, targets: Numbers, random: RowRandom) -> Numbers:
    """One target for each distinct row, with odds of 1 / in-degree, by a race of exponentials."""
    keys = RowRandom.of(0, random.bits("linked document")[rows], targets)
    delays = -np.log1p(-keys.uniform("race"))
    if self.links.diversity:
      delays *= self.graph.in_degrees[targets]
    is_elsewhere = np.zeros(len(rows), bool)
    if self.links.anchored:
      is_elsewhere = ~self._is_anchored(first, rows, targets)
    order = np.lexsort((delays, is_elsewhere, rows))
    return targets[order[np.diff(rows[order], prepend=-1) > 0]]

  def _is_anchored(self, first: Chunks, rows: Numbers, targets: Numbers) -> Bool[np.ndarray, "N"]:
    """Whether the row's segment A has a mention that bears the target's id."""
    corpus, wanted = self.documents.corpus, np.unique(rows)
    ends = (
      np.searchsorted(corpus.mention_starts, at[wanted]) for at in (first.starts, first.stops)
    )
    owners, mentions = items_between(*ends)
    names = [corpus.entities[entity] for entity in corpus.mention_entities[mentions].tolist()]
    mentioned = RowRandom.of(0, wanted[owners], np.array([hash_id(n) for n in names], np.uint64))
    return np.isin(RowRandom.of(0, rows, corpus.id_hashes[targets]).keys, mentioned.keys)

  def limit_partners(self, others: Chunks, continuations: Offsets) -> Offsets:
    """In short documents, B's length would otherwise tell a continuation from the rest."""
    if not self.links.cap:
      return others.stops
    capped = fill_within(self.documents.corpus, others.starts, others.stops, continuations)
    return np.where(continuations > 0, capped, others.stops)
