"""`plmx evaluate`. A fine-tuned head is scored as its task says, and the rest by `SCORERS`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from plmx import charts, files, log
from plmx.checkpoints import graph_run
from plmx.data.embeddings.retrieval import Collection, is_retrieval
from plmx.data.embeddings.similarity import read_similarity
from plmx.data.knowledge.answers import Answers, Ranking
from plmx.data.knowledge.triples import Graph, Triples, read_triples
from plmx.data.tables.records import Options
from plmx.data.task_rows import sampled_ids
from plmx.errors import Error
from plmx.inference.model import Model, load
from plmx.inference.predict import Predictor
from plmx.inference.search import CrossEncoder, score_search, vectors_of
from plmx.models.pooling import Pooling
from plmx.models.transe import TransE

Scores = dict[str, Any]
_DISTANCES_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  source: str  # MODEL, as it was given.
  load: Callable[[], Model]
  data: str
  options: Options
  changes: Mapping[str, Any]  # To the settings that the model was saved with.
  pooling: str | None
  captions: str | None = None
  report: str | None = None
  rerank: str | None = None  # A cross-encoder.
  rerank_top: int = 100


def _score_head(task: str | None, request: Request) -> Scores:
  predictor = Predictor(request.load(), task, request.changes)
  for flag in ("pooling", "captions", "report"):
    if getattr(request, flag):
      raise Error(
        f"--{flag} means nothing to {predictor.kind.name}, which has a head. Leave it out."
      )
  return predictor.evaluate_file(request.data, request.options)


def _is_cross_encoder(request: Request) -> bool:
  """Whether the model's head may read pairs, and no pooling makes an embedder of it."""
  saved = request.load().saved
  reads_pairs = saved.head.kind == "sequence" and saved.head.options.get("num_texts") != 1
  return reads_pairs and not saved.pooling and not request.pooling


def _embedder(request: Request, texts: Sequence[str]) -> tuple[Model, Pooling]:
  if _is_cross_encoder(request):
    raise Error(
      f"{request.source} scores texts with a head, as a cross-encoder does, and was not trained to "
      "embed them. To score that head, give one labelled file and leave out --task. To embed with "
      "its encoder all the same, add --pooling mean."
    )
  model = request.load()
  model.tokenizer.check_known(sampled_ids(model.tokenizer, texts), request.data)
  return model, model.pooling(request.pooling)


def _reported(
  request: Request, score: Callable[[], tuple[Scores, Sequence[charts.Plot]]]
) -> Scores:
  """The report's place is checked before the long work."""
  with files.new_file(Path(request.report)) if request.report else nullcontext() as draft:
    scores, plots = score()
    if draft:
      body = charts.table(scores) + charts.plotted(plots)
      draft.write_text(charts.page(f"{request.source} on {request.data}", body), "utf-8")
  return scores


def _score_retrieval(request: Request) -> Scores:
  """How well an embedding finds the relevant documents."""
  collection = Collection(request.data, "test", request.options.encoding)
  model, pooling = _embedder(request, [text for pair in collection.pairs for text in pair])
  judge = CrossEncoder(load(request.rerank)) if request.rerank else None
  top = request.rerank_top
  return _reported(request, lambda: (score_search(model, pooling, collection, judge, top), ()))


def _score_similarity(request: Request) -> Scores:
  """Spearman's correlation with gold similarities: of cosines, or of a cross-encoder's scores."""
  benchmark = read_similarity(request.data, request.options, request.captions)
  gives_scores = _is_cross_encoder(request) and request.load().head.task == "regress"
  if gives_scores and not Path(request.data).is_dir():
    log.info(f"{request.source} is a cross-encoder, so its head scores each pair.")
    return _score_head("regress", request)
  model, pooling = _embedder(request, benchmark.texts)

  def score() -> tuple[Scores, Sequence[charts.Plot]]:
    vectors = np.concatenate([*vectors_of(model, pooling, benchmark.texts, pooling.prompt())])
    return benchmark.score(vectors), benchmark.plots(vectors)

  return _reported(request, score)


def _numbered_triples(graph: Graph, request: Request) -> Triples:
  entities = {name: n for n, name in enumerate(graph.entities)}
  relations = {name: n for n, name in enumerate(graph.relations)}
  triples = []
  for place, (head, relation, tail) in read_triples(request.data, request.options.encoding):
    try:
      triples.append((entities[head], relations[relation], entities[tail]))
    except KeyError as error:
      raise Error(
        f"{place}: the graph of {request.source} has no {error.args[0]}. Remove the line, or train "
        "with this file as data.test_path."
      ) from None
  if not triples:
    raise Error(f"{request.data} has no triples. Give a file that does.")
  return np.array(triples, np.int32)


def _score_transe(request: Request) -> Scores:
  """Filtered ranks of a file's triples, under the vectors of a TransE run."""
  graph, settings, params = graph_run.read_run(request.source)
  triples = _numbered_triples(graph, request)
  num_entities = len(graph.entities)
  known = Answers(np.concatenate([graph.known, triples]), num_entities, len(graph.relations))
  ranking = Ranking(triples, known, num_entities)
  rank = jax.jit(TransE.from_settings(settings).ranks)
  params, candidates = jax.device_put((params, ranking.candidates))
  size = min(max(_DISTANCES_AT_ONCE // num_entities, 1), len(triples))
  batches = np.resize(np.arange(len(triples)), (-(-len(triples) // size), size))
  ranks = np.concatenate([rank(params, candidates, ranking.batch(rows)) for rows in batches])
  return ranking.metrics(ranks[: len(triples)])


# By `--task`.
SCORERS = {"retrieval": _score_retrieval, "sts": _score_similarity, "transe": _score_transe}


def _own_task(request: Request) -> str | None:
  if graph_run.is_graph_run(request.source):  # It has no encoder to load.
    return "transe"
  model = request.load()
  if model.head.task or not model.saved.pooling:
    return model.head.task
  return "retrieval" if is_retrieval(request.data) else "sts"


def evaluate(task: str | None, request: Request) -> Scores:
  name = task or _own_task(request)
  if request.rerank and name != "retrieval":
    raise Error("--rerank is for a search. Add --task retrieval, or leave it out.")
  if name in SCORERS:
    return SCORERS[name](request)
  return _score_head(task, request)
