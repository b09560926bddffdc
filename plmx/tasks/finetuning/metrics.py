"""Metrics of classes, sets of labels, scores and tags, each over a whole set and as a fraction."""

import collections
import math
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from plmx.data.embeddings.similarity import spearman
from plmx.data.tagging import entities


def _ratio(part: ArrayLike, whole: ArrayLike) -> float:
  return float(np.divide(part, whole)) if whole else 0.0


def micro(hits: ArrayLike, found: ArrayLike, gold: ArrayLike) -> dict[str, float]:
  """From each class's count of right predictions, of all predictions and of gold items."""
  hits, found, gold = np.sum(hits), np.sum(found), np.sum(gold)
  return {
    "f1": _ratio(2 * hits, found + gold),
    "precision": _ratio(hits, found),
    "recall": _ratio(hits, gold),
  }


def macro_f1(hits: ArrayLike, found: ArrayLike, gold: ArrayLike) -> float:
  """The mean over the classes that are predicted or gold at least once."""
  total = np.add(found, gold)
  return float(np.mean(2 * np.asarray(hits)[total > 0] / total[total > 0])) if total.any() else 0.0


def class_metrics(
  gold: Int[np.ndarray, "N"], found: Int[np.ndarray, "N"], classes: int, null: int | None
) -> dict[str, float]:
  """`f1` is the micro mean without the `null` class, which with two classes is the binary F1.

  With no such class it is the macro mean.
  """
  hits, founds, golds = (
    np.bincount(ids, minlength=classes).astype(float) for ids in (gold[gold == found], found, gold)
  )
  total, macro = len(gold), macro_f1(hits, founds, golds)
  spread = math.sqrt((total**2 - founds @ founds) * (total**2 - golds @ golds))
  f1 = {"f1": macro} if null is None else micro(*np.delete([hits, founds, golds], null, axis=1))
  matthews = _ratio(hits.sum() * total - founds @ golds, spread)
  return {"accuracy": _ratio(hits.sum(), total), **f1, "macro_f1": macro, "matthews": matthews}


def label_set_metrics(
  gold: Bool[np.ndarray, "N C"], found: Bool[np.ndarray, "N C"]
) -> dict[str, float]:
  counts = (gold & found).sum(0), found.sum(0), gold.sum(0)
  exact = float((gold == found).all(1).mean())
  return {**micro(*counts), "macro_f1": macro_f1(*counts), "accuracy": exact}


def score_metrics(gold: Float[np.ndarray, "N"], found: Float[np.ndarray, "N"]) -> dict[str, float]:
  """A correlation with a constant is not defined, and is NaN."""
  import scipy.stats

  varies = np.ptp(gold) > 0 and np.ptp(found) > 0
  return {
    "pearson": float(scipy.stats.pearsonr(gold, found)[0]) if varies else math.nan,
    "spearman": spearman(gold, found),
    "mse": float(np.mean((gold - found) ** 2)),
  }


def macro_precision_and_recall(
  gold: Int[np.ndarray, "N"], found: Int[np.ndarray, "N"]
) -> dict[str, float]:
  """Over the classes that are predicted or gold at least once."""
  classes = np.union1d(gold, found)[:, None]
  hits = ((gold == classes) & (found == classes)).sum(1)
  return {
    f"macro_{name}": float(np.mean(hits / np.maximum((ids == classes).sum(1), 1)))
    for name, ids in {"precision": found, "recall": gold}.items()
  }


def loose_macro(gold: Bool[np.ndarray, "N C"], found: Bool[np.ndarray, "N C"]) -> dict[str, float]:
  """Ling and Weld's: each example's precision and recall are averaged, and give one F1."""
  precision, recall = (
    float(np.mean((gold & found).sum(1) / np.maximum(sets.sum(1), 1))) for sets in (found, gold)
  )
  scores = {"f1": _ratio(2 * precision * recall, precision + recall)}
  scores |= {"precision": precision, "recall": recall}
  return {f"loose_macro_{name}": value for name, value in scores.items()}


def _counts(gold: set[tuple], found: set[tuple]) -> list[list[int]]:
  """Hits, predictions and gold items for each type, which is an item's first entry."""
  counters = [
    collections.Counter(item[0] for item in items) for items in (gold & found, found, gold)
  ]
  return [[counter[kind] for kind in sorted(counters[1] | counters[2])] for counter in counters]


def tag_metrics(gold: Sequence[Sequence[str]], found: Sequence[Sequence[str]]) -> dict[str, float]:
  """`word_macro_f1` ignores where entities begin and end, as PICO is scored."""

  def spans(sentences: Iterable[Sequence[str]]) -> set[tuple]:
    return {(*entity, n) for n, tags in enumerate(sentences) for entity in entities(tags)}

  def words(spans: set[tuple]) -> set[tuple]:
    return {(kind, word, n) for kind, start, stop, n in spans for word in range(start, stop)}

  sets = spans(gold), spans(found)
  counts = _counts(*sets)
  by_word = macro_f1(*_counts(*map(words, sets)))
  return {**micro(*counts), "macro_f1": macro_f1(*counts), "word_macro_f1": by_word}
