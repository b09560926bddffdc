"""Pairs of sentences with a gold similarity: any scored file, SentEval's seven sets, and CxC."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real

from plmx import files
from plmx.charts import Plot
from plmx.data import tables
from plmx.data.embeddings.benchmark import Benchmark, Vectors, unit
from plmx.data.review import Line, Mistake, Review, text_lines, worst_of
from plmx.data.tables.binary import is_dataset
from plmx.data.tables.records import Options
from plmx.data.tables.values import as_number, shown
from plmx.data.task_files import texts
from plmx.data.text_files import read_lines
from plmx.errors import Error

_BANDS = 5  # Of the gold scale. The top one holds the pairs that alignment is measured on.
_MOST_FOR_UNIFORMITY = 5000
_DRAWS, _DRAW_SEED = 1000, 123


class Pair(NamedTuple):
  first: str
  second: str
  gold: float
  place: str


def spearman(gold: Real[np.ndarray, "N"], found: Float[np.ndarray, "N"]) -> float:
  import scipy.stats

  varies = np.ptp(gold) > 0 and np.ptp(found) > 0
  return float(scipy.stats.spearmanr(gold, found)[0]) if varies else math.nan


def uniformity(vectors: Vectors) -> float:
  """Wang and Isola's: the log of the mean of exp(-2 |x - y|^2) over distinct unit vectors."""
  some = unit(vectors[:: len(vectors) // _MOST_FOR_UNIFORMITY + 1].astype(np.float64))
  closeness = np.exp(4 * (some @ some.T - 1))
  others = len(some) * (len(some) - 1)
  return math.log((closeness.sum() - closeness.trace()) / others) if others else math.nan


class Similarity(Benchmark):
  """`spearman` is the mean over the sets. The `plotted` one also gives alignment and uniformity."""

  metric = "spearman"

  def __init__(self, sets: Mapping[str, Sequence[Pair]], plotted: str) -> None:
    numbers: dict[str, int] = {}
    self._pairs = sets[plotted]
    self._plotted, self._sides, self._gold = plotted, {}, {}
    for name, pairs in sets.items():
      sides = [[" ".join(text.split()) for text in pair[:2]] for pair in pairs]
      if empty := next((p for p, both in zip(pairs, sides, strict=True) if not all(both)), None):
        raise Error(f"{empty.place}: a sentence is empty. Fill it in, or remove the pair.")
      self._sides[name] = np.array(
        [[numbers.setdefault(t, len(numbers)) for t in s] for s in sides]
      )
      self._gold[name] = np.array([pair.gold for pair in pairs])
    self.texts = list(numbers)

  def _cosines(self, name: str, vectors: Vectors) -> Float[np.ndarray, "P"]:
    return unit(vectors[self._sides[name]].astype(np.float64)).prod(1).sum(-1)

  def _bands(self) -> tuple[Int[np.ndarray, "N"], Float[np.ndarray, "E"]]:
    gold = self._gold[self._plotted]
    edges = np.linspace(gold.min(), gold.max(), _BANDS + 1)
    return np.digitize(gold, edges[1:-1], right=True), edges

  def score(self, vectors: Vectors) -> dict[str, float]:
    each = {name: spearman(gold, self._cosines(name, vectors)) for name, gold in self._gold.items()}
    close = self._cosines(self._plotted, vectors)[self._bands()[0] == _BANDS - 1]
    return {
      "examples": sum(map(len, self._gold.values())),
      "spearman": float(np.mean(list(each.values()))),
      **(each if len(each) > 1 else {}),
      "alignment": float(np.mean(2 - 2 * close)) if len(close) else math.nan,
      "uniformity": uniformity(vectors[np.unique(self._sides[self._plotted])]),
    }

  def plots(self, vectors: Vectors) -> list[Plot]:
    cosines, (bands, edges) = self._cosines(self._plotted, vectors), self._bands()
    bins, curves = np.linspace(cosines.min() - 1e-3, cosines.max() + 1e-3, 31), {}
    for band in np.unique(bands):
      density = np.histogram(cosines[bands == band], bins, density=True)[0]
      points = zip((bins[1:] + bins[:-1]) / 2, density, strict=True)
      curves[f"{edges[band]:.3g} to {edges[band + 1]:.3g}"] = list(points)
    return [Plot("Density by gold score", "cosine", curves)]

  def review(self, vectors: Vectors) -> Review:
    import scipy.stats

    cosines = self._cosines(self._plotted, vectors)
    gold_ranks, ranks = map(scipy.stats.rankdata, (self._gold[self._plotted], cosines))

    def mistake(pair: Pair, cosine: float, moved: float) -> Mistake:
      scores = [Line("Gold", f"{pair.gold:g}"), Line("Cosine", f"{cosine:.3f}")]
      return Mistake(moved, pair.place, text_lines(pair[:2]) + scores)

    mistakes = map(mistake, self._pairs, cosines, abs(gold_ranks - ranks))
    return Review(worst_of(mistakes), "pairs whose rank by cosine is farthest from their gold rank")


class Captions(Similarity):
  """CxC's ratings are correlated, so it draws half of the images, and one pair for each."""

  def __init__(self, pairs: Sequence[Pair], images: Sequence[Any]) -> None:
    super().__init__({"cxc": pairs}, "cxc")
    self._images = np.unique(images, return_inverse=True)[1]

  def score(self, vectors: Vectors) -> dict[str, float]:
    cosines, counts = self._cosines("cxc", vectors), np.bincount(self._images)
    by_image, rng = np.argsort(self._images, kind="stable"), np.random.default_rng(_DRAW_SEED)
    images = rng.integers(len(counts), size=(_DRAWS, max(len(counts) // 2, 1)))
    drawn = by_image[(np.cumsum(counts) - counts)[images] + rng.integers(counts[images])]
    scores = [spearman(self._gold["cxc"][rows], cosines[rows]) for rows in drawn]
    spread = {"bootstrap_spearman": float(np.mean(scores)), "bootstrap_std": float(np.std(scores))}
    return super().score(vectors) | spread


def _read_pairs(path: files.PathLike, options: Options) -> list[Pair]:
  table = tables.read_table(path, options)
  if table.columns.key("agg_score") and table.columns.key("caption1"):
    raise Error(f"{path} is CxC, which names captions by id. Give COCO's file as --captions.")
  examples = texts.read_scores(table, options)
  if len(examples[0].texts) != 2:
    raise Error(f"{path} has one text a row, but similarity needs two. Set data.text_columns.")
  return [Pair(e.texts[0], e.texts[1], e.label, e.place) for e in examples]


def _read_year(folder: Path, encoding: str | None) -> list[Pair]:
  """All of a year's subsets as one. A pair with an empty gold line was never scored."""
  pairs = []
  for path in sorted(folder.glob("STS.input.*.txt*")):
    gold_path = path.with_name(path.name.replace(".input.", ".gs."))
    lines, golds = list(read_lines(path, encoding)), list(read_lines(gold_path, encoding))
    if len(lines) != len(golds):
      raise Error(f"{path} has {len(lines)} lines, but {gold_path} {len(golds)}. Copy both again.")
    for number, (line, gold) in enumerate(zip(lines, golds, strict=True), 1):
      sides, place = line.split("\t"), f"{path}, line {number}"
      if gold.strip() and (len(sides) < 2 or as_number(gold) is None):
        raise Error(f"{place}: found {shown(line)} with the score {shown(gold)}. Correct them.")
      if (score := as_number(gold)) is not None:
        pairs.append(Pair(sides[0], sides[1], score, place))
  return pairs


def _read_senteval(folder: Path, encoding: str | None) -> Similarity:
  names = {f"sts{year}": f"STS{year}-en-test" for year in range(12, 17)}
  names |= {"stsb": "sts-test.csv*", "sickr": "SICK_test_annotated.txt*"}
  sets = {}
  for name, pattern in names.items():
    path = min(folder.rglob(pattern), default=None)
    if path and path.is_dir():
      sets[name] = _read_year(path, encoding)
    elif path:
      sets[name] = _read_pairs(path, Options(encoding=encoding))
    if not sets.get(name):
      raise Error(
        f"{folder} has no {pattern.rstrip('*')}. Give SentEval's data/downstream with all seven "
        "sets, or one file of scored pairs."
      )
  return Similarity(sets, "stsb")


def _read_captions(path: Path) -> dict[str, tuple[str, Any]]:
  """Each caption's text and image by its id, from COCO's file or that of Karpathy's split."""
  whole = files.read_object(path)
  try:
    if "annotations" in whole:
      return {str(a["id"]): (a["caption"], a["image_id"]) for a in whole["annotations"]}
    sentences = (sentence for image in whole["images"] for sentence in image["sentences"])
    return {str(s["sentid"]): (s["raw"], s["imgid"]) for s in sentences}
  except (KeyError, TypeError):
    raise Error(
      f"{path} has no captions. Give captions_val2014.json or dataset_coco.json."
    ) from None


def _read_cxc(path: files.PathLike, captions_path: Path, options: Options) -> Captions:
  captions, pairs, images = _read_captions(captions_path), [], []
  for record in tables.read_table(path, options).records:
    ids = [re.sub(".*:", "", record.text(side)) for side in ("caption1", "caption2")]
    gold = as_number(record.need("agg_score"))
    if gold is None or not set(ids) <= captions.keys():
      raise Error(
        f"{record.place}: its agg_score is no number, or {captions_path} lacks one of the captions "
        f"{' and '.join(ids)}. Give the captions of COCO's 2014 validation images."
      )
    pairs.append(Pair(captions[ids[0]][0], captions[ids[1]][0], gold, record.place))
    images.append(captions[ids[0]][1])
  return Captions(pairs, images)


def read_similarity(
  path: files.PathLike, options: Options, captions: files.PathLike | None = None
) -> Similarity:
  if captions:
    return _read_cxc(path, Path(captions), options)
  if Path(path).is_dir() and not is_dataset(path):
    return _read_senteval(Path(path), options.encoding)
  return Similarity({"pairs": _read_pairs(path, options)}, "pairs")
