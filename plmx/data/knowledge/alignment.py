"""Puts each entity on the first token of its mention, and packs a row's entities into slots."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from plmx import log
from plmx.data.column import batches
from plmx.data.corpus import Corpus
from plmx.data.corpus_index import Parts
from plmx.data.knowledge.linker import Link
from plmx.data.knowledge.store import Knowledge
from plmx.data.pretraining.chunks import ChunkIndex
from plmx.data.task_rows import TaskRows

_SLOT_MULTIPLE = 8


def into_slots(
  entities: Int[np.ndarray, "*B L"], slots: int
) -> tuple[Int[np.ndarray, "*B E"], Int[np.ndarray, "*B E"]]:
  """The first entities of each row and their positions. An empty slot has -1, at position 0."""
  order = np.argsort(entities < 0, axis=-1, kind="stable")[..., :slots]
  rows = np.take_along_axis(entities, order, axis=-1)
  return rows.astype(np.int32), np.where(rows >= 0, order, 0).astype(np.int32)


class CorpusEntities:
  """A corpus's mentions, as rows of the table. Those that the table lacks count as none."""

  def __init__(self, corpus: Corpus, knowledge: Knowledge) -> None:
    self.corpus = corpus
    self._rows, size = knowledge.rows(corpus.entities), len(knowledge.vectors.array)

    def build() -> Parts:
      counts, before = np.zeros(size, np.int64), np.zeros(1, np.int64)
      yield {"known_before": before}
      for run in batches(len(corpus.mention_entities)):
        rows = self._rows[corpus.mention_entities[run]]
        np.add.at(counts, rows[rows >= 0], 1)
        before = before[-1] + np.cumsum(rows >= 0)
        yield {"known_before": before}
      yield {"counts": counts}

    stored = corpus.index.arrays("mentions", [self._rows, size], build)
    self.counts = stored["counts"][:]  # Of each row's mentions.
    self._known_before = stored["known_before"]

  def at(self, sources: Int[np.ndarray, "B L"]) -> Int[np.ndarray, "B L"]:
    """The entity whose mention starts at each of these tokens of the corpus, or -1."""
    starts = self.corpus.mention_starts
    if not len(starts):
      return np.full(sources.shape, -1, np.int32)
    nearest = np.minimum(np.searchsorted(starts, sources), len(starts) - 1)
    rows = self._rows[self.corpus.mention_entities[nearest]]
    return np.where(starts[nearest] == sources, rows, -1)

  def select(self, chunks: ChunkIndex, least: int) -> ChunkIndex:
    """Those with at least so many entities."""

    def build() -> Parts:
      for run in chunks.runs():
        first, last = (
          self._known_before[np.searchsorted(self.corpus.mention_starts, edge)]
          for edge in (run.starts, run.stops)
        )
        kept = run[np.flatnonzero(last - first >= least)]
        yield {"starts": kept.starts, "stops": kept.stops}

    inputs = [*chunks.arrays, self._known_before, least]
    return ChunkIndex.in_order(**self.corpus.index.arrays("entity_chunks", inputs, build))


def _links(knowledge: Knowledge, text: str, given: Sequence[Link]) -> list[Link]:
  """The file's own, then the linker's where the file has none."""
  kept = [link for link in given if link.score > knowledge.threshold]
  found = knowledge.link(text)
  return kept + [f for f in found if not any(k.start < f.end and f.start < k.end for k in kept)]


def _first_token(offsets: Int[np.ndarray, "T 2"], text: str, link: Link) -> int | None:
  """None if the token was cut off."""
  start = link.end - len(text[link.start : link.end].lstrip())
  holding = np.flatnonzero((offsets[:, 0] <= start) & (start < offsets[:, 1]))
  return int(holding[0]) if len(holding) else None


def with_entities(rows: TaskRows, knowledge: Knowledge | None, name: str) -> TaskRows:
  """Adds the entities of a task's texts to its rows, and reports the coverage as that of `name`."""
  if knowledge is None:
    return rows
  pieces, links, known = rows.pieces, 0, 0
  entities = np.full(len(pieces.ids), -1, np.int32)
  # Repeated texts share their tokens.
  for n in {start: n for n, start in enumerate(pieces.starts) if start < pieces.stops[n]}.values():
    text, start, stop = pieces.texts[n], pieces.starts[n], pieces.stops[n]
    found = _links(knowledge, text, pieces.links[n] if pieces.links else ())
    for link, row in zip(found, knowledge.rows(link.entity for link in found), strict=True):
      links, known = links + 1, known + (row >= 0)
      token = _first_token(pieces.offsets[start:stop], text, link) if row >= 0 else None
      if token is not None and entities[start + token] < 0:
        entities[start + token] = row
  before = np.concatenate([[0], np.cumsum(entities >= 0)])
  in_sequence = (before[rows.spans.stops] - before[rows.spans.starts]).sum(-1)
  covered = np.mean(in_sequence.reshape(len(rows), -1).any(1))
  if before[-1]:
    log.info(
      f"Entities in {name}: {known:,} of {links:,} links have a vector, {before[-1]:,} of those "
      f"lie on a token of their own, and {covered:.0%} of the rows have one."
    )
  else:
    log.warn(
      f"No row of {name} has an entity with a vector ({links:,} links were found), so the model "
      "sees only text. Set data.entity_linker, or data.entity_titles if the links are page titles."
    )
  slots = max(-(-in_sequence.max() // _SLOT_MULTIPLE), 1) * _SLOT_MULTIPLE

  def inputs(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    sources = batch["sources"]
    found, positions = into_slots(np.where(sources >= 0, entities[sources], -1), slots)
    vectors = knowledge.vectors.take(found)
    return {"entities": found, "entity_positions": positions, "entity_vectors": vectors}

  return dataclasses.replace(rows, more_inputs=inputs) if len(entities) else rows
