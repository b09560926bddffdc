"""`plmx prepare` and `plmx tokenizer`: from raw inputs to a corpus, or to a vocabulary."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from plmx import files, log
from plmx.data.corpus import Corpus
from plmx.data.corpus_writer import replace_links
from plmx.data.tokenizers import Tokenizer
from plmx.data_pipelines import executors, progress, vocabulary, workspace
from plmx.data_pipelines.building import build_shards
from plmx.data_pipelines.documents import Document, composed
from plmx.data_pipelines.merge import Merger
from plmx.data_pipelines.parts import Part
from plmx.data_pipelines.readers import RawInputs
from plmx.errors import Error

_HIGH_UNKNOWN_RATE = 0.05
_INPUT_PER_SAMPLED_CHARACTER = 8  # Of a dump, most is markup.


def _empty(inputs: RawInputs, why: str = "") -> Error:
  return Error(f"{inputs.name} is empty: no text was found{why}. Point at files that hold text.")


def sample_texts(
  inputs: RawInputs, seed: int = 0, characters: int = vocabulary.SAMPLE_CHARACTERS, workers: int = 1
) -> Iterator[str]:
  """The texts of a bounded sample of blocks. All the input is read, but only those are parsed."""
  budget, is_empty = _INPUT_PER_SAMPLED_CHARACTER * characters, True
  with (
    progress.showing("Sampling", inputs.total_bytes) as advance,
    executors.Executor(None, workers) as executor,
  ):
    every_block = Part(inputs.files).blocks(executor, advance)
    sampled = vocabulary.bounded_sample(every_block, lambda block: block.size, budget, seed)
  for block in sampled:
    for record in block.records():
      if isinstance(record, Document):
        is_empty = is_empty and not record.text.strip()
        yield composed(record).text
      elif record.fault:
        inputs.check([record.fault])
  if is_empty:
    raise _empty(inputs)


def write_corpus(
  inputs: RawInputs,
  output: files.PathLike,
  *,
  tokenizer: Tokenizer | None = None,
  kind: str = "wordpiece",
  vocab_size: int = vocabulary.DEFAULT_SIZE,
  tfidf_links: int | None = None,
  workers: int = 1,
  scheduler: str | None = None,
) -> dict[str, Any]:
  """Stores the inputs and returns a summary. Given no tokenizer, it trains one of `kind` first."""
  with workspace.beside(output) as (folder, draft):
    if tokenizer is None:
      log.info(f"No tokenizer was given: training a {kind} vocabulary on {inputs.name}.")
      texts = sample_texts(inputs, workers=1 if scheduler else workers)
      tokenizer = vocabulary.train(texts, kind=kind, vocab_size=vocab_size)
    merger = Merger(build_shards(inputs, tokenizer, folder, workers, scheduler))
    if not merger.num_documents:
      for path in folder.glob("*.npz"):
        path.unlink()
      raise _empty(inputs, f" but {files.to_json(merger.dropped)}" if merger.dropped else "")
    summary = merger.write(draft, tokenizer)
    if tfidf_links:
      from plmx.data.pretraining import tfidf

      log.info(f"Linking each document to its {tfidf_links} nearest by TF-IDF.")
      summary = replace_links(draft, *tfidf.neighbours(Corpus(draft), tfidf_links))
  if (rate := summary["unknown_rate"]) > _HIGH_UNKNOWN_RATE:
    log.warn(
      f"{rate:.0%} of the tokens are unknown to the vocabulary of {tokenizer.source}. Use one for "
      "this language, or train one with `plmx tokenizer`."
    )
  return summary


def _open(
  inputs: Sequence[files.PathLike], output: files.PathLike, options: dict[str, Any]
) -> RawInputs:
  """Takes the options of `Inputs` out of `options`."""
  files.require_empty(Path(output))
  names = options.keys() & {"documents", "text_column", "header", "encoding", "skip_bad"}
  return RawInputs(inputs, **{name: options.pop(name) for name in names})


def prepare(
  inputs: Sequence[files.PathLike], output: files.PathLike, **options: Any
) -> dict[str, Any]:
  """Builds a corpus. The options are those of `Inputs` and `write_corpus`."""
  opened = _open(inputs, output, options)
  return write_corpus(opened, output, **options)


def train_tokenizer(
  inputs: Sequence[files.PathLike],
  output: files.PathLike,
  *,
  seed: int = 0,
  sample_characters: int = vocabulary.SAMPLE_CHARACTERS,
  **options: Any,
) -> dict[str, Any]:
  """Trains and saves a vocabulary. The options are those of `Inputs` and `vocabulary.train`."""
  texts = sample_texts(_open(inputs, output, options), seed, sample_characters)
  with files.new_folder(output) as folder:
    tokenizer = vocabulary.train(texts, seed=seed, sample_characters=sample_characters, **options)
    tokenizer.save(folder)
  if tokenizer.vocab_size < options.get("vocab_size", 0):
    log.warn(f"The text supports only {tokenizer.vocab_size:,} pieces. For more, give more text.")
  return {"vocab_size": tokenizer.vocab_size, "fingerprint": tokenizer.fingerprint}
