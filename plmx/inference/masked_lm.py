"""How well a language model fills masks in a text.

The masks are words of the text, whatever its tokens. So any two models fill the same gaps, and the
loss for each character compares models whose vocabularies differ.
"""

import collections
import functools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import regex
from jaxtyping import Array, Bool, Float, Int

from plmx.data import scripts
from plmx.data.layout import Spans
from plmx.data.random import RowRandom
from plmx.data.review import MOST_SHOWN, Line, Mark, Mistake, Review, worst_of
from plmx.data.task_rows import Pieces, TaskRows, tokenize
from plmx.data.tokenizers import Tokenizer
from plmx.data_pipelines.documents import Document, content_id
from plmx.errors import Error
from plmx.inference import batching
from plmx.inference.model import Model
from plmx.interop.signature import matmul_precision
from plmx.tasks.text import TOKEN_INPUTS, tokens_of

_RATE = 0.15
_LOGITS_AT_ONCE = 2**27
_ALONE = f"{scripts.HAN.pattern}|{scripts.UNSPACED.pattern}"  # Each such character is a word.
_WORD = regex.compile(rf"(?:{_ALONE})\p{{M}}*|(?:(?!{_ALONE})[\p{{L}}\p{{N}}\p{{M}}])+|\S")


class _Guesses(NamedTuple):
  """For each token of some texts. Only those of the masked ones mean anything."""

  losses: Float[np.ndarray, "T"]
  likeliest: Int[np.ndarray, "T"]


def _inside(ranges: Int[np.ndarray, "N 2"], size: int) -> Bool[np.ndarray, "C"]:
  """Whether each of `size` characters lies in one of the ranges."""
  opened, closed = (np.bincount(edge, minlength=size + 1) for edge in ranges.T)
  return np.cumsum(opened - closed)[:size] > 0


def masked_words(text: str) -> Int[np.ndarray, "N 2"]:
  """Their ranges of characters, which depend on nothing but the text."""
  words = np.array([word.span() for word in _WORD.finditer(text)], int).reshape(-1, 2)
  return words[RowRandom.of(0, zlib.crc32(text.encode()), words[:, 0]).uniform("mask") < _RATE]


def _masked_tokens(pieces: Pieces, tokenizer: Tokenizer) -> tuple[Bool[np.ndarray, "T"], int]:
  """Those that touch a masked word, and how many characters they hide, without spaces.

  An unknown token is easy to guess and stands for any text, so it is never masked.
  """
  is_masked, characters = np.zeros(len(pieces.ids), bool), 0
  unknown = tokenizer.find_special("unk")
  for text, start, stop in zip(pieces.texts, pieces.starts, pieces.stops, strict=True):
    before = np.cumsum([0, *_inside(masked_words(text), len(text))])
    offsets, is_known = pieces.offsets[start:stop], pieces.ids[start:stop] != unknown
    is_masked[start:stop] = (before[offsets[:, 1]] > before[offsets[:, 0]]) & is_known
    hidden = np.flatnonzero(_inside(offsets[is_masked[start:stop]], len(text)))
    characters += sum(not text[n].isspace() for n in hidden)
  return is_masked, characters


def _predict(model: Model, params: Any, batch: Any) -> tuple[Array, Array]:
  with matmul_precision(model.config):
    logits: Any = model.module.apply(
      {"params": params}, tokens_of(batch), batch["positions"], method="mask_logits"
    )
  log_chances = jax.nn.log_softmax(logits[..., : model.tokenizer.vocab_size])
  losses = -jnp.take_along_axis(log_chances, batch["targets"][..., None], -1)[..., 0]
  return losses, log_chances.argmax(-1)


class _Scorer:
  def __init__(self, model: Model, length: int) -> None:
    self._model, self._length = model, length
    self._predict = jax.jit(functools.partial(_predict, model))

  def _rows(self, pieces: Pieces, is_masked: Bool[np.ndarray, "T"]) -> TaskRows:
    """Each text in equal parts that fit a row, without those that have no mask."""
    layout = self._model.tokenizer.layout(1)
    room, edges = self._length - layout.num_special, []
    for start, stop in zip(pieces.starts, pieces.stops, strict=True):
      cuts = np.linspace(start, stop, -((start - stop) // room) + 1).round().astype(int)
      edges += [(a, b) for a, b in zip(cuts, cuts[1:], strict=False) if is_masked[a:b].any()]
    starts, stops = np.array(edges, int).reshape(-1, 2, 1).swapaxes(0, 1)
    return TaskRows(layout, pieces, Spans(starts, stops), np.arange(len(edges)))

  def _batches(
    self, rows: TaskRows, is_masked: Bool[np.ndarray, "T"]
  ) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """With each, the place in the pieces of every token that it predicts, or -1."""
    before, buckets = np.cumsum([0, *is_masked]), collections.defaultdict(list)
    counts = (before[rows.spans.stops] - before[rows.spans.starts])[:, 0]
    for number, length in enumerate(rows.lengths.tolist()):
      buckets[batching.bucket_length(length, self._length)].append(number)
    devices = len(batching.devices_for(int(is_masked.sum())))
    for length, numbers in buckets.items():
      slots = batching.bucket_length(int(counts[numbers].max()), length)
      most = max(_LOGITS_AT_ONCE // (slots * self._model.config.vocab_size), 1)
      size = min(batching.batch_size(length, len(numbers) // devices), most) * devices
      for start in range(0, len(numbers), size):
        chosen = numbers[start : start + size]
        batch = rows.batch(np.resize(chosen, size), length)
        is_target = is_masked[batch["sources"]] & (batch["sources"] >= 0)
        positions = np.argsort(~is_target, kind="stable")[:, :slots]
        is_real = np.take_along_axis(is_target, positions, 1)
        positions = np.where(is_real, positions, positions[:, :1])
        inputs = {name: batch[name] for name in TOKEN_INPUTS} | {"positions": positions}
        inputs["targets"] = np.take_along_axis(batch["ids"], positions, 1)
        inputs["ids"] = np.where(is_target, self._model.tokenizer.special("mask"), batch["ids"])
        is_real[len(chosen) :] = False
        yield np.where(is_real, np.take_along_axis(batch["sources"], positions, 1), -1), inputs

  def guess(self, pieces: Pieces, is_masked: Bool[np.ndarray, "T"]) -> _Guesses:
    guesses = _Guesses(np.zeros(len(is_masked)), np.zeros(len(is_masked), int))
    if not is_masked.any():
      return guesses
    batches, total = self._batches(self._rows(pieces, is_masked), is_masked), int(is_masked.sum())
    for places, outputs in batching.run_batches(self._predict, self._model.params, batches, total):
      for column, values in zip(guesses, outputs, strict=True):
        column[places[places >= 0]] = values[places >= 0]
    return guesses


def _mistakes(
  model: Model, documents: Sequence[Document], pieces: Pieces, guesses: _Guesses
) -> Iterator[Mistake]:
  losses = np.where(guesses.likeliest == pieces.ids, 0, guesses.losses)
  for place in np.argsort(-losses)[: min(MOST_SHOWN, np.count_nonzero(losses))]:
    document = documents[np.searchsorted(pieces.starts, place, "right") - 1]
    text = Line("Text", document.text, [Mark(*pieces.offsets[place].tolist())])
    guess = Line("Model", model.decode([guesses.likeliest[place]]).strip())
    yield Mistake(losses[place], document.title or document.id, [text, guess])


def _distinct(documents: Iterable[Document]) -> Iterator[Document]:
  seen = {content_id("")}
  for document in documents:
    if (key := content_id(document.text.strip())) not in seen:
      seen.add(key)
      yield document


def score(
  model: Model, documents: Iterable[Document], length: int, name: str
) -> tuple[dict[str, float], Review]:
  """Of rows with up to `length` tokens. `name` is what messages call the documents."""
  tokenizer, scorer = model.tokenizer, _Scorer(model, length)
  sums, worst = collections.Counter[str](), list[Mistake]()
  for block in batching.blocks(_distinct(documents), lambda document: len(document.text)):
    pieces = tokenize(tokenizer, [document.text for document in block])
    tokenizer.check_known(pieces.ids, name)
    is_masked, characters = _masked_tokens(pieces, tokenizer)
    guesses = scorer.guess(pieces, is_masked)
    unknown, tokens = tokenizer.count_unknown(pieces.ids)
    sums.update(
      documents=len(block),
      masked=int(is_masked.sum()),
      characters=characters,
      loss=guesses.losses.sum(),
      right=int((guesses.likeliest == pieces.ids)[is_masked].sum()),
      unknown=unknown,
      tokens=tokens,
    )
    worst = worst_of([*worst, *_mistakes(model, block, pieces, guesses)])
  if not sums["characters"]:
    raise Error(f"{name} has too little text to mask a word of it. Give more.")
  scores = {
    "examples": sums["documents"],
    "masked_tokens": sums["masked"],
    "mlm_loss": float(sums["loss"] / sums["masked"]),
    "mlm_accuracy": sums["right"] / sums["masked"],
    "loss_per_character": float(sums["loss"] / sums["characters"]),
    "unknown_tokens": sums["unknown"] / sums["tokens"],
  }
  return scores, Review(worst, "masked tokens that the model found least likely")
