"""Spearman's correlation of an embedding's cosines with gold similarities."""

from typing import Any

from plmx.data.embeddings.similarity import read_similarity
from plmx.inference.scorers import Request, score_embeddings


def evaluate(request: Request) -> dict[str, Any]:
  return score_embeddings(request, read_similarity(request.data, request.options, request.captions))
