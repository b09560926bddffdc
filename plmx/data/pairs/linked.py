"""LinkBERT's pairs (arXiv 2203.15827): B follows A, is random, or is from a page that A links to.

The authors released no pretraining code. Where their paper is silent, this follows BERT.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from plmx import log
from plmx.data.chunks import Chunks, Offsets, fill_within
from plmx.data.corpus import hash_id
from plmx.data.graph import Graph
from plmx.data.pairs import next_sentence
from plmx.data.ragged import items_between
from plmx.data.random import RowRandom
from plmx.errors import Error

_LINKED = 2
_RANDOM_TRIES = 32  # To find a document that is not linked. A page that links to all has none.
Numbers = Int[np.ndarray, "N"]


class Pairs(next_sentence.Pairs):
  label_names = ("contiguous", "random", "linked")

  @functools.cached_property
  def graph(self) -> Graph:
    return Graph(self.documents, self.links.links_of(self.documents.corpus))

  @functools.cached_property
  def coverage(self) -> float:
    """The share of rows whose document has a link to follow."""
    bounds = self.documents.corpus.token_bounds
    return self.graph.has_links[np.searchsorted(bounds, self.chunks.starts, "right") - 1].mean()

  @classmethod
  def review(cls, schemes: Sequence["Pairs"]) -> None:
    if not any(scheme.coverage for scheme in schemes):
      names = ", ".join(scheme.documents.corpus.name for scheme in schemes)
      raise Error(
        f"data.pairs is linked, but no training document of {names} links to another. Link similar "
        "documents by TF-IDF with data.link_graph=tfidf, or set data.pairs=next_sentence."
      )
    for scheme in schemes:
      log.info(
        f"Links in {scheme.documents.corpus.name}: {scheme.graph.in_degrees.sum():,} between "
        f"training documents; {scheme.coverage:.0%} of the rows have one to follow."
      )

  def choose_partners(
    self, own: Numbers, first: Chunks, can_follow: Bool[np.ndarray, "B"], random: RowRandom
  ) -> tuple[Numbers, Numbers]:
    """A label that cannot be served is left out of the draw, so a label is always true."""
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
