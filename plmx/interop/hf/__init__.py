"""Hugging Face's folders. A new family of models is one module here, and a line in `FAMILIES`."""

from plmx.interop.hf import (
  bert,
  deberta,
  distilbert,
  electra,
  ernie,
  modernbert,
  mpnet,
  nezha,
  own_code,
  roberta,
  xlnet,
)

FAMILIES = (
  bert.BERT,
  deberta.DEBERTA,
  distilbert.DISTILBERT,
  electra.ELECTRA,
  ernie.ERNIE,
  modernbert.MODERNBERT,
  mpnet.MPNET,
  nezha.NEZHA,
  roberta.ROBERTA,
  roberta.XLM_ROBERTA,
  xlnet.XLNET,
  own_code.PLMX,  # Last, since it takes whatever has no class in transformers.
)
