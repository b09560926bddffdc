"""`plmx prepare`: reads, tokenizes and stores documents."""

import collections
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from plmx import files, log
from plmx.data.corpus_writer import CorpusWriter, TokenizedDocument
from plmx.data.tokenizer import Tokenizer
from plmx.data_pipelines import readers, sources, vocabulary
from plmx.data_pipelines.documents import Document
from plmx.data_pipelines.encoding import tokenize_document
from plmx.errors import Error

_BATCH_CHARACTERS = 1_000_000
_HIGH_UNKNOWN_RATE = 0.05
_LAYOUT_WORDS = {
  "jsonl": "JSON Lines",
  "file": "plain text, a document a file",
  "block": "plain text, with blank lines between documents",
  "line": "plain text, a document a line",
}
_Tokenized = list[TokenizedDocument | None]
_worker_tokenizer: Tokenizer


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
  batch, size = [], 0
  for document in documents:
    batch.append(document)
    size += len(document.text) + 1
    if size >= _BATCH_CHARACTERS:
      yield batch
      batch, size = [], 0
  yield batch


def _start_worker(tokenizer: Tokenizer) -> None:
  global _worker_tokenizer
  os.environ["TOKENIZERS_PARALLELISM"] = "false"
  _worker_tokenizer = tokenizer


def _tokenize_in_worker(batch: list[Document]) -> _Tokenized:
  return [tokenize_document(document, _worker_tokenizer) for document in batch]


def _tokenize(
  batches: Iterable[list[Document]], tokenizer: Tokenizer, workers: int
) -> Iterator[tuple[list[Document], _Tokenized]]:
  """Each batch with its result, in order, and with only a few in memory."""
  if workers == 1:
    yield from ((batch, [tokenize_document(d, tokenizer) for d in batch]) for batch in batches)
    return
  fresh = Tokenizer(tokenizer.backend, tokenizer.source)  # Its cached state does not pickle whole.
  pending: collections.deque[tuple[list[Document], Future[_Tokenized]]] = collections.deque()
  with ProcessPoolExecutor(
    workers, multiprocessing.get_context("spawn"), _start_worker, (fresh,)
  ) as pool:
    for batch in batches:
      pending.append((batch, pool.submit(_tokenize_in_worker, batch)))
      if len(pending) > 2 * workers:
        done, result = pending.popleft()
        yield done, result.result()
    yield from ((done, result.result()) for done, result in pending)


def write_corpus(
  read: Callable[[], Iterable[Document]],
  output: files.PathLike,
  *,
  name: str,
  tokenizer: Tokenizer | None = None,
  vocab_size: int = vocabulary.DEFAULT_SIZE,
  kind: str = "wordpiece",
  workers: int = 1,
) -> dict[str, Any]:
  """Stores what `read()` yields and returns a summary. Given no tokenizer, it trains one first."""
  with files.new_folder(output) as folder:
    if tokenizer is None:
      log.info(f"No tokenizer was given: training a {kind} vocabulary on {name}.")
      tokenizer = vocabulary.train((d.text for d in read()), kind=kind, vocab_size=vocab_size)
    writer, unknown_id = CorpusWriter(folder, tokenizer), tokenizer.find_special("unk")
    dropped: collections.Counter[str] = collections.Counter()
    tokens = unknown = 0
    for batch, results in _tokenize(_batches(read()), tokenizer, workers):
      kept = [result for result in results if result is not None]
      writer.add(kept)
      dropped["empty_documents"] += len(batch) - len(kept)
      dropped["mentions_without_tokens"] += sum(len(d.mentions) for d in batch) - sum(
        len(d.mentions) for d in kept
      )
      dropped["repeated_or_self_links"] += sum(
        len(d.links) - len(r.links) for d, r in zip(batch, results, strict=True) if r is not None
      )
      tokens += sum(len(d.tokens) for d in kept)
      unknown += sum(int((d.tokens == unknown_id).sum()) for d in kept)
    if not tokens:
      raise Error(f"{name} is empty: no text was found in it. Point at files that hold your text.")
    if unknown / tokens > _HIGH_UNKNOWN_RATE:
      log.warn(
        f"{unknown / tokens:.0%} of the tokens are unknown to the vocabulary of {tokenizer.source}."
      )
    return writer.finish({"unknown_rate": unknown / tokens, "dropped": dict(+dropped)})


def prepare(
  inputs: Sequence[files.PathLike],
  output: files.PathLike,
  *,
  tokenizer: Tokenizer | None = None,
  vocab_size: int = vocabulary.DEFAULT_SIZE,
  kind: str = "wordpiece",
  workers: int = 1,
  documents: str = "auto",
) -> dict[str, Any]:
  """Prepares files, folders and globs. `documents` says what one document of plain text is."""
  files.require_empty(Path(output))
  paths = sources.find_files(inputs)
  layouts = [readers.detect_layout(path, len(paths)) for path in paths]
  layouts = [found if "jsonl" in found or documents == "auto" else documents for found in layouts]
  for layout, count in collections.Counter(layouts).items():
    log.info(f"Reading {count} file{'s' * (count > 1)} as {_LAYOUT_WORDS[layout]}.")
  return write_corpus(
    lambda: readers.read_documents(paths, layouts),
    output,
    name=", ".join(map(str, inputs)),
    tokenizer=tokenizer,
    vocab_size=vocab_size,
    kind=kind,
    workers=workers,
  )


def train_tokenizer(
  inputs: Sequence[files.PathLike], output: files.PathLike, **options: Any
) -> Any:
  """Trains a vocabulary on files, folders and globs. The options are `vocabulary.train`'s."""
  with files.new_folder(output) as folder:
    paths = sources.find_files(inputs)
    documents = readers.read_documents(paths, [readers.detect_layout(p, len(paths)) for p in paths])
    tokenizer = vocabulary.train((document.text for document in documents), **options)
    tokenizer.save(folder)
  return {"vocab_size": tokenizer.vocab_size}
