"""Spearman's correlation with gold similarities: of cosines, or of a cross-encoder's scores."""

from pathlib import Path
from typing import Any

from plmx import log
from plmx.data.embeddings.similarity import read_similarity
from plmx.inference import scorers


def evaluate(request: scorers.Request) -> dict[str, Any]:
  benchmark = read_similarity(request.data, request.options, request.captions)
  gives_scores = scorers.is_cross_encoder(request) and request.load().head.task == "regress"
  if gives_scores and not Path(request.data).is_dir():
    log.info(f"{request.source} is a cross-encoder, so its head scores each pair.")
    return scorers.evaluate("regress", request)
  return scorers.score_embeddings(request, benchmark)
