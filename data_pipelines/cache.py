"""Opens whatever `data.path` names as a corpus, preparing raw files on their first use."""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

import plmx
from plmx import files, log
from plmx.data import corpus
from plmx.data.corpus import Corpus
from plmx.data.tokenizer import Tokenizer
from plmx.errors import Error

# Below this a vocabulary from another language has been used by mistake, and training is futile.
_LEAST_KNOWN_SHARE = 0.5


def _cached(identity: Any, build: Callable[[Path], dict[str, Any]]) -> Corpus:
  key = json.dumps([identity, corpus.FORMAT_VERSION, plmx.__version__]).encode()
  folder = files.cache_folder("corpora") / hashlib.sha256(key).hexdigest()[:24]
  with filelock.FileLock(folder.with_suffix(".lock")):
    if not corpus.is_corpus(folder):
      log.info(f"Prepared {files.to_json(build(folder))}, cached in {folder}.")
  return Corpus(folder)


def _open(
  path: files.PathLike | None, tokenizer: Tokenizer | None, vocab_size: int | None, kind: str
) -> Corpus:
  if path is not None and corpus.is_corpus(path):
    return Corpus(path)

  from plmx.data_pipelines import prepare, sample, sources, vocabulary

  size = min(vocab_size or vocabulary.DEFAULT_SIZE, vocabulary.DEFAULT_SIZE)
  vocabulary_identity = tokenizer.fingerprint if tokenizer else [kind, size]
  if path is None:
    return _cached(
      [sys.version, vocabulary_identity],
      lambda folder: prepare.write_corpus(
        sample.read,
        folder,
        name="the built-in sample",
        tokenizer=tokenizer,
        vocab_size=size,
        kind=kind,
      ),
    )
  stamps = [
    (str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in sources.find_files([path])
  ]
  return _cached(
    [stamps, vocabulary_identity],
    lambda folder: prepare.prepare([path], folder, tokenizer=tokenizer, vocab_size=size, kind=kind),
  )


def open_corpus(
  path: files.PathLike | None,
  tokenizer: Tokenizer | None = None,
  vocab_size: int | None = None,
  kind: str = "wordpiece",
) -> Corpus:
  """A prepared corpus, raw files, or with no path the built-in sample.

  Raw text with no tokenizer gets a newly trained one, of at most `vocab_size` pieces.
  """
  opened = _open(path, tokenizer, vocab_size, kind)
  opened.name = "the built-in sample" if path is None else str(path)
  if tokenizer is not None and tokenizer.fingerprint != opened.tokenizer.fingerprint:
    raise Error(
      f"{opened.name} was prepared with a vocabulary ({opened.tokenizer.vocab_size} tokens) "
      f"other than that of {tokenizer.source} ({tokenizer.vocab_size} tokens). Unset "
      f"data.tokenizer, or run `plmx prepare` again with --tokenizer {tokenizer.source}."
    )
  unknown_rate = opened.manifest["summary"]["unknown_rate"]
  if 1 - unknown_rate < _LEAST_KNOWN_SHARE:
    raise Error(
      f"The vocabulary does not fit {opened.name}: {unknown_rate:.0%} of its tokens are unknown. "
      "Set data.tokenizer to one for this language, or unset it so that one is trained."
    )
  return opened
