"""One row for each piece of a stream: `reused text | A <sep> B <sep> <cls>`, with its order."""

import dataclasses
import enum
import functools
import math
import string

import numpy as np
from jaxtyping import Bool

from plmx.data.masking import Candidates, Masking
from plmx.data.masking.checked import checked_choice
from plmx.data.permutation.stream import Pieces, Places
from plmx.data.random import RowRandom
from plmx.data.tokenizer import Tokenizer
from plmx.errors import Error

Columns = dict[str, np.ndarray]
_MARKS_THAT_START_WORDS = set(string.punctuation) - set("'=>")


class Kind(enum.IntEnum):
  CONTEXT = 0
  TARGET = 1
  FUNCTIONAL = 2  # <sep> and <cls>: ordered like targets, but never predicted.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
  """The `data.*` settings."""

  seq_len: int
  reuse_len: int
  memory_len: int
  permutation_len: int
  num_predictions: int
  masking: Masking

  def __post_init__(self) -> None:
    rest = self.seq_len - self.reuse_len
    if self.room < 2:
      raise Error(
        f"data.reuse_len ({self.reuse_len}) leaves {rest} of data.seq_len ({self.seq_len}) for two "
        "segments and three special tokens. Lower data.reuse_len."
      )
    if self.reuse_len % self.permutation_len or rest % self.permutation_len:
      raise Error(
        f"data.permutation_len ({self.permutation_len}) must divide both data.reuse_len "
        f"({self.reuse_len}) and the rest of data.seq_len ({rest}). Use an even data.seq_len and "
        "unset the other two."
      )
    if not 1 <= self.num_predictions < self.seq_len:
      raise Error(
        f"A row of {self.seq_len} tokens cannot predict {self.num_predictions}. Change "
        "data.mask_rate or data.max_predictions."
      )

  @property
  def room(self) -> int:
    """The tokens of A and B together."""
    return self.seq_len - self.reuse_len - 3

  @property
  def reuse_quota(self) -> int:
    return math.ceil(self.num_predictions * self.reuse_len / self.seq_len)

  @property
  def shortest_piece(self) -> int:
    """A piece this long has room for a random B that repeats nothing in the row or its memory."""
    return self.memory_len + self.seq_len + self.room


def _segments(
  pieces: Pieces, offsets: Places, recipe: Recipe, random: RowRandom
) -> tuple[Places, Places]:
  """The length of A and the offset of B, for rows that start at `offsets`."""
  room, start = recipe.room, offsets + recipe.reuse_len
  before, after = pieces.around(start + np.arange(room + 1))
  is_cut = before[:, 1:room] == 0
  num_cuts, sentence_end = is_cut.sum(1), np.where(before[:, -1] > 0, room + after[:, -1] + 1, room)
  cut = 1 + (np.cumsum(is_cut, axis=1) > random.below("cut", num_cuts)[:, None]).argmax(1)
  a_length = np.where(num_cuts > 0, cut, sentence_end)[:, None]
  follows = ((num_cuts > 0) & (random.uniform("follows") < 0.5))[:, None]

  # A random B lies beyond the row and before its memory, going round the piece.
  first = offsets + recipe.seq_len
  spare = pieces.lengths - recipe.shortest_piece + 1
  drawn, wanted = first + random.below("other text", spare, 1), np.maximum(room - a_length, 1)
  other = np.maximum(drawn - pieces.around(drawn)[0], first)
  other_length = drawn + wanted + pieces.around(drawn + wanted - 1)[1] - other

  b_length = np.where(follows, sentence_end[:, None] - a_length, other_length)
  b_kept = np.minimum(b_length, np.maximum(room - a_length, room // 2))  # The longer is trimmed.
  return room - b_kept, np.where(follows, start + a_length, other)


class Instances:
  """Builds rows, a whole batch at a time."""

  def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
    self._tokenizer, self._recipe = tokenizer, recipe
    self._end, self._sep, self._cls = (tokenizer.special(role) for role in ("eod", "sep", "cls"))

  @functools.cached_property
  def _starts_a_word(self) -> Bool[np.ndarray, "V"]:
    pieces = self._tokenizer.pieces(np.arange(self._tokenizer.vocab_size))
    return np.array([p in _MARKS_THAT_START_WORDS or p.startswith("<") for p in pieces])

  def reused(self, pieces: Pieces, offsets: Places, random: RowRandom) -> Columns:
    """The first part of the rows that start at `offsets`."""
    sources = pieces.sources(offsets + np.arange(self._recipe.reuse_len))
    ids = np.where(sources >= 0, pieces.stream.corpus.tokens[sources].astype(np.int32), self._end)
    part = self._ordered(pieces, ids, sources, self._recipe.reuse_quota, random)
    return part | {"type_ids": np.zeros_like(ids)}

  def _pair(self, pieces: Pieces, offsets: Places, random: RowRandom) -> Columns:
    recipe, columns = self._recipe, np.arange(self._recipe.room + 3)
    a_length, b_offset = _segments(pieces, offsets, recipe, random)
    in_b = columns > a_length
    at = np.where(in_b, b_offset - a_length - 1, offsets + recipe.reuse_len) + columns
    is_sep, is_cls = (columns == a_length) | (columns == columns[-2]), columns == columns[-1]
    sources = np.where(is_sep | is_cls, -1, pieces.sources(at))
    words = pieces.stream.corpus.tokens[sources].astype(np.int32)
    ids = np.where(sources >= 0, words, self._end)
    ids = np.where(is_cls, self._cls, np.where(is_sep, self._sep, ids))
    part = self._ordered(pieces, ids, sources, recipe.num_predictions - recipe.reuse_quota, random)
    part["kinds"][is_sep | is_cls] = Kind.FUNCTIONAL
    return part | {"type_ids": (in_b + is_cls.astype(np.int32))}

  def _ordered(
    self, pieces: Pieces, ids: Places, sources: Places, quota: int, random: RowRandom
  ) -> Columns:
    """One part of the rows, with each token's kind and its rank in the order of prediction."""

    def flipped(x: np.ndarray) -> np.ndarray:  # Spans are drawn in the order of the real text.
      return np.where(pieces.is_reversed, x[:, ::-1], x)

    corpus, block = pieces.stream.corpus, self._recipe.permutation_len
    word_starts = corpus.word_starts[sources] | self._starts_a_word[ids] | (sources < 0)
    candidates = Candidates(
      ids=flipped(ids),
      allowed=np.ones(ids.shape, bool),
      word_starts=flipped(word_starts) | (np.arange(ids.shape[1]) == 0),
      budget=np.full(len(ids), quota),
      sources=flipped(sources),
      corpus=corpus,
    )
    chosen = flipped(checked_choice(self._recipe.masking, candidates, random, quota))
    blocks, within = np.divmod(np.arange(ids.shape[1]), block)
    ranks = blocks * block + np.argsort(random.bits("order", block), axis=1)[:, within]
    kinds = np.where(chosen, Kind.TARGET, Kind.CONTEXT).astype(np.int8)
    return {"ids": ids, "kinds": kinds, "ranks": ranks.astype(np.int32)}

  def rows(self, pieces: Pieces, offsets: Places, random: RowRandom) -> Columns:
    """Whole rows. They need no padding."""
    first = self.reused(pieces, offsets, random)
    second = self._pair(pieces, offsets, RowRandom(random.bits("second part")))
    rows = {name: np.hstack([first[name], second[name]]) for name in first}
    chosen = rows["kinds"] == Kind.TARGET
    is_target = np.arange(self._recipe.num_predictions) < chosen.sum(1)[:, None]
    positions = np.zeros(is_target.shape, np.int32)
    positions[is_target] = np.nonzero(chosen)[1]
    return rows | {
      "target_positions": positions,
      "is_target": is_target,
      "is_reversed": pieces.is_reversed[:, 0],
      "segment_ids": np.ones_like(rows["ids"]),
      "keys": random.dropout_keys(),
    }
