"""`plmx embed`: lines, records or a corpus's documents to an array, a part at a time."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plmx import files, log
from plmx.data.corpus import Corpus, is_corpus
from plmx.data.embeddings.passages import Passages
from plmx.data.tables.records import Options
from plmx.errors import Error
from plmx.inference.batching import blocks
from plmx.inference.model import Model, load, warn_of_cuts


def _count(passages: Passages, path: files.PathLike) -> int:
  """A fault in the file shows now, not hours from now."""
  total, blank = 0, 0
  for passage in passages:
    total += 1
    if not passage.texts[0]:
      blank += 1
  if blank == total:
    raise Error(f"{path} has no text. Give a file with one text on each line.")
  passages.announce(total)
  if blank:
    log.warn(f"{path} has {blank:,} blank line(s) or text(s). Each gets the vector of no words.")
  return total


def _named(passages: Passages) -> Iterator[tuple[str, Any]]:
  return ((f"line {p.line}" if p.id is None else str(p.id), p.texts[0]) for p in passages)


def _documents(corpus: Corpus, model: Model) -> Iterator[tuple[str, Any]]:
  if corpus.tokenizer.fingerprint != model.tokenizer.fingerprint:
    raise Error(
      f"{corpus.name} was prepared with another vocabulary than that of {model.saved.source}. Give "
      "its raw text, or prepare it again with the model as --tokenizer."
    )
  bounds = itertools.pairwise(corpus.token_bounds)
  return ((corpus.ids[n], corpus.tokens[start:stop]) for n, (start, stop) in enumerate(bounds))


def embed_file(
  source: files.PathLike,
  data: files.PathLike,
  output: Path,
  pooling: str | None,
  normalize: bool | None = None,
  own_code: dict[str, Any] | None = None,
  prompt_name: str | None = None,
  options: Options | None = None,
) -> dict[str, Any]:
  """Each record's id, or else its line, goes to a file beside the array. Plain text needs none."""
  corpus = Corpus(data) if is_corpus(data) else None
  ids_path = output.with_suffix(".ids.txt")
  if corpus:
    total, has_ids = corpus.num_documents, True
  else:
    passages = Passages(data, options or Options())
    total, has_ids = _count(passages, data), not passages.is_plain
  with contextlib.ExitStack() as stack:
    array = stack.enter_context(open(stack.enter_context(files.new_file(output)), "wb"))
    if has_ids:
      ids = stack.enter_context(open(stack.enter_context(files.new_file(ids_path)), "wb"))
    model = load(source, **own_code or {})
    chosen = model.pooling(pooling, normalize)
    prompt = chosen.prompt(prompt_name)
    shape = (total, chosen.width(model.config.hidden_size))
    embed = model.embed_tokens if corpus else model.embed_counting_cuts
    if corpus and not chosen.max_length:
      chosen = chosen._replace(max_length=model.config.working_length)
    np.lib.format.write_array_header_1_0(
      array, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    items = _documents(corpus, model) if corpus else _named(passages)
    cut = 0
    for part in blocks(items, lambda item: len(item[1])):
      names, texts = zip(*part, strict=True)
      vectors, more = embed(texts, chosen, prompt)
      array.write(vectors.astype("<f4").tobytes())
      cut += more
      if has_ids:
        ids.writelines(f"{' '.join(name.splitlines())}\n".encode() for name in names)
  warn_of_cuts(cut, total, chosen)
  return {
    "output": str(output),
    **({"ids": str(ids_path)} if has_ids else {}),
    "examples": total,
    "dimensions": shape[1],
    "pooling": chosen.kind,
    "normalized": chosen.normalize,
    **({"prompt": prompt} if prompt else {}),
    "truncated": cut,
  }
