"""`plmx evaluate`. A fine-tuned head is scored as its task says, and the rest by `SCORERS`."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from plmx import charts, files, log
from plmx.checkpoints import graph_run
from plmx.config.validation import check_values
from plmx.data.corpus import Corpus, is_corpus
from plmx.data.embeddings.retrieval import Collection, is_retrieval
from plmx.data.embeddings.similarity import read_similarity
from plmx.data.knowledge.answers import Answers, Ranking
from plmx.data.knowledge.triples import Graph, Triples, read_triples
from plmx.data.review import Line, Mistake, Review, per_label, sameness, worst_of
from plmx.data.tables.records import Options
from plmx.data.task_rows import sampled_ids
from plmx.data_pipelines.documents import Document, composed
from plmx.data_pipelines.readers import RawInputs
from plmx.data_pipelines.wrapping import unwrapped
from plmx.errors import Error
from plmx.inference import masked_lm, report
from plmx.inference.model import Model, load
from plmx.inference.predict import Predictor, refuse_unused
from plmx.inference.search import CrossEncoder, can_rerank, reads_pairs, score_search, vectors_of
from plmx.models.pooling import Pooling
from plmx.models.transe import TransE

Scores = dict[str, Any]
_DISTANCES_AT_ONCE = 2**22
_LONGEST_ROW = 512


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


class Outcome(NamedTuple):
  scores: Scores
  review: Review
  plots: Sequence[charts.Plot] = ()


def _refuse_embedding_flags(request: Request, task: str) -> None:
  for flag in ("pooling", "captions"):
    if getattr(request, flag):
      raise Error(f"--{flag} means nothing to {task}, which has a head. Leave it out.")


def _score_head(task: str | None, request: Request) -> Outcome:
  predictor = Predictor(request.load(), task, request.changes)
  _refuse_embedding_flags(request, predictor.kind.name)
  return Outcome(*predictor.evaluate_file(request.data, request.options))


def _documents(request: Request) -> Iterator[Document]:
  """Those that `plmx prepare` would find, or those of a corpus that it made."""
  if is_corpus(request.data):
    corpus = Corpus(request.data)
    for n in range(corpus.num_documents):
      _, (start,), (stop,) = corpus.texts(np.array([n]))
      text = corpus.tokenizer.backend.decode(corpus.tokens[start:stop].tolist())
      yield Document(corpus.ids[n], text, corpus.titles[n])
    return
  options = request.options
  column = str(options.text_columns[0]) if options.text_columns else None
  inputs = RawInputs(
    [request.data], text_column=column, header=options.header, encoding=options.encoding
  )
  for document in inputs.documents(collections.Counter()):
    yield unwrapped(composed(document))


def _score_masked_lm(request: Request) -> Outcome:
  model = request.load()
  model.check_fills_masks()
  _refuse_embedding_flags(request, "masked_lm")
  refuse_unused(request.changes, ["data.seq_len"], "masked_lm")
  check_values(request.changes)
  length = request.changes.get("data.seq_len") or _usual_length(model)
  model.config.check_length(length)
  return Outcome(*masked_lm.score(model, _documents(request), length, request.data))


def _usual_length(model: Model) -> int:
  """A run's model has seen no longer rows than it was trained on, whatever its positions allow."""
  record = model.saved.run_record
  return record["data"]["seq_len"] if record else min(model.config.working_length, _LONGEST_ROW)


def _is_cross_encoder(request: Request) -> bool:
  """Whether the model's head may read pairs, and no pooling makes an embedder of it."""
  saved = request.load().saved
  return reads_pairs(saved.head) and not saved.pooling and not request.pooling


def _embedder(request: Request, texts: Sequence[str], has_fit_head: bool) -> tuple[Model, Pooling]:
  """With a head that could do the job itself, the user may have meant that head."""
  if has_fit_head:
    raise Error(
      f"{request.source} scores texts with a head, as a cross-encoder does, and was not trained to "
      "embed them. To score that head, give one labelled file and leave out --task. To embed with "
      "its encoder all the same, add --pooling mean."
    )
  model = request.load()
  model.tokenizer.check_known(sampled_ids(model.tokenizer, texts), request.data)
  return model, model.pooling(request.pooling)


def _score_retrieval(request: Request) -> Outcome:
  """How well an embedding finds the relevant documents."""
  collection = Collection(request.data, "test", request.options.encoding)
  texts = [text for pair in collection.pairs for text in pair]
  has_fit_head = _is_cross_encoder(request) and can_rerank(request.load().head)
  model, pooling = _embedder(request, texts, has_fit_head)
  judge = CrossEncoder(load(request.rerank)) if request.rerank else None
  return Outcome(*score_search(model, pooling, collection, judge, request.rerank_top))


def _score_similarity(request: Request) -> Outcome:
  """Spearman's correlation with gold similarities: of cosines, or of a cross-encoder's scores."""
  benchmark = read_similarity(request.data, request.options, request.captions)
  gives_scores = _is_cross_encoder(request) and request.load().head.task == "regress"
  if gives_scores and not Path(request.data).is_dir():
    log.info(f"{request.source} is a cross-encoder, so its head scores each pair.")
    return _score_head("regress", request)
  model, pooling = _embedder(request, benchmark.texts, _is_cross_encoder(request))
  vectors = np.concatenate([*vectors_of(model, pooling, benchmark.texts, pooling.prompt())])
  return Outcome(benchmark.score(vectors), benchmark.review(vectors), benchmark.plots(vectors))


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


def _score_transe(request: Request) -> Outcome:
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
  ranks = ranks[: len(triples)]

  def mistake(n: int) -> Mistake:
    head, relation, tail = triples[n]
    names = graph.entities[head], graph.relations[relation], graph.entities[tail]
    place = f"Its two ends have the ranks {ranks[n, 0]:,g} and {ranks[n, 1]:,g}."
    return Mistake(ranks[n].max(), place, list(map(Line, ("Head", "Relation", "Tail"), names)))

  worst = worst_of(map(mistake, np.flatnonzero(ranks.max(1) > 1).tolist()))
  return Outcome(ranking.metrics(ranks), Review(worst, "triples with the worst rank"))


# By `--task`.
SCORERS = {
  "masked_lm": _score_masked_lm,
  "retrieval": _score_retrieval,
  "sts": _score_similarity,
  "transe": _score_transe,
}


def _own_task(request: Request) -> str | None:
  if graph_run.is_graph_run(request.source):  # It has no encoder to load.
    return "transe"
  model = request.load()
  if model.head.task:
    return model.head.task
  if model.saved.pooling:
    return "retrieval" if is_retrieval(request.data) else "sts"
  return None


def evaluate(task: str | None, request: Request) -> Scores:
  name = task or _own_task(request)
  if request.rerank and name != "retrieval":
    raise Error("--rerank is for a search. Add --task retrieval, or leave it out.")
  # The report's place is checked before the long work.
  with files.new_file(Path(request.report)) if request.report else nullcontext() as draft:
    outcome = SCORERS[name](request) if name in SCORERS else _score_head(task, request)
    if draft:
      draft.write_text(report.page(f"{request.source} on {request.data}", *outcome), "utf-8")
  confusions = outcome.review.confusions
  if alarm := sameness(confusions):
    log.warn(alarm)
  return outcome.scores | ({"per_label": per_label(confusions)} if confusions else {})
