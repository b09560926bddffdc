"""Several streams of rows as one, each with a fixed share."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Int

from plmx.data.layout import Layout

PERIOD = 100_000  # Rows after which the order of sources repeats; shares are exact to one of them.


class Stream(Protocol):
  layout: Layout

  @property
  def rows_per_epoch(self) -> int: ...

  def rows(self, counters: Int[np.ndarray, "B"]) -> dict[str, np.ndarray]: ...


class Mixture:
  """Spaces each source's rows evenly, so that every batch has nearly the exact shares.

  Each source keeps its own order and epochs. A row is a function of its counter alone.
  """

  def __init__(self, sources: Sequence[Stream], weights: Sequence[float]) -> None:
    self._sources, self.layout = sources, sources[0].layout
    self._counts = np.maximum(np.rint(np.divide(weights, sum(weights)) * PERIOD), 1).astype(int)
    turns = np.concatenate([np.arange(count) for count in self._counts])
    owners = np.repeat(np.arange(len(sources)), self._counts)
    order = np.argsort((turns + 0.5) / self._counts[owners], kind="stable")
    self._owners, self._turns = owners[order], turns[order]

  @property
  def rows_per_epoch(self) -> int:
    """The rows before any source starts its second epoch."""
    periods, turns = np.divmod([source.rows_per_epoch for source in self._sources], self._counts)
    places = np.flatnonzero(self._turns == turns[self._owners])
    return int((periods[self._owners[places]] * len(self._owners) + places).min())

  def rows(self, counters: Int[np.ndarray, "B"]) -> dict[str, np.ndarray]:
    periods, places = np.divmod(counters, len(self._owners))
    owners = self._owners[places]
    own_counters = periods * self._counts[owners] + self._turns[places]
    parts = [self._sources[n].rows(own_counters[owners == n]) for n in np.unique(owners)]
    order = np.argsort(np.argsort(owners, kind="stable"))
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
