"""XLNet's instances: contiguous text, with targets and an order to predict them in.

The documents are one stream of tokens. Each row of a batch reads its own slice of that, as
`reused text | A <sep> B <sep> <cls>`.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from plmx.data.corpus_index import Parts
from plmx.data.pretraining.chunks import Documents
from plmx.data.pretraining.masking import Candidates, Masking, checked_choice
from plmx.data.random import RowRandom
from plmx.data.scripts import WORD_STARTING_MARKS
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error

Places = Int[np.ndarray, "B _"]
RowNumbers = Int[np.ndarray, "B"]
Columns = dict[str, np.ndarray]


class TokenStream:
  """The documents end to end, each followed by an end mark. Nothing is copied."""

  def __init__(self, documents: Documents) -> None:
    self.corpus = corpus = documents.corpus

    def build() -> Parts:
      ends = np.zeros(1, np.int64)
      yield {"bounds": ends}
      for numbers in documents.runs():
        _, firsts, stops = corpus.texts(numbers)
        ends = ends[-1] + np.cumsum(stops - firsts + 1)
        yield {"firsts": firsts, "bounds": ends}

    stored = corpus.index.arrays("stream", [documents.numbers], build)
    self._firsts, self._bounds = stored["firsts"], stored["bounds"]

  def __len__(self) -> int:
    return int(self._bounds[-1])

  def sources(self, places: Places) -> Places:
    """Each token's place in the corpus, or -1 for an end mark."""
    documents = np.searchsorted(self._bounds, places, side="right") - 1
    sources = self._firsts[documents] + places - self._bounds[documents]
    return np.where(places < self._bounds[documents + 1] - 1, sources, -1)

  def around(self, places: Places) -> tuple[Places, Places]:
    """How many tokens of its sentence come before and after each. An end mark stands alone."""
    sources, bounds = self.sources(places), self.corpus.sentence_bounds
    after, is_text = np.searchsorted(bounds, sources, side="right"), sources >= 0
    first, last = bounds[after - 1], bounds[after] - 1
    return np.where(is_text, sources - first, 0), np.where(is_text, last - sources, 0)


@dataclasses.dataclass(frozen=True)
class Slices:
  """For each row, a range of a stream that it reads round and round. Offsets count along it."""

  stream: TokenStream
  starts: Int[np.ndarray, "B 1"]
  lengths: Int[np.ndarray, "B 1"]
  is_reversed: Bool[np.ndarray, "B 1"]

  @classmethod
  def cut(
    cls,
    stream: TokenStream,
    count: int,
    numbers: Int[np.ndarray, "B"],
    is_reversed: Bool[np.ndarray, "B"],
  ) -> "Slices":
    """These `numbers` of the `count` slices that together are the whole stream."""
    starts, stops = ((numbers[:, None] + n) * len(stream) // count for n in (0, 1))
    return cls(stream, starts, stops - starts, is_reversed[:, None])

  def _places(self, offsets: Places) -> Places:
    return self.starts + np.where(self.is_reversed, -1 - offsets, offsets) % self.lengths

  def sources(self, offsets: Places) -> Places:
    return self.stream.sources(self._places(offsets))

  def around(self, offsets: Places) -> tuple[Places, Places]:
    """`Stream.around`, in each row's own direction."""
    before, after = self.stream.around(self._places(offsets))
    return np.where(self.is_reversed, after, before), np.where(self.is_reversed, before, after)


class TokenKind(enum.IntEnum):
  CONTEXT = 0
  TARGET = 1
  FUNCTIONAL = 2  # <sep> and <cls>: ordered like targets, but never predicted.


@dataclasses.dataclass(frozen=True, kw_only=True)
class InstanceConfig:
  """The `data.*` settings."""

  seq_len: int
  reuse_len: int
  memory_len: int
  permutation_len: int
  num_predictions: int
  masking: Masking

  def __post_init__(self) -> None:
    rest = self.seq_len - self.reuse_len
    if self.max_tokens < 2:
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
  def max_tokens(self) -> int:
    """The tokens of A and B together."""
    return self.seq_len - self.reuse_len - 3

  @property
  def reuse_quota(self) -> int:
    return math.ceil(self.num_predictions * self.reuse_len / self.seq_len)

  @property
  def shortest_slice(self) -> int:
    """A slice this long has room for a random B that repeats nothing in the row or its memory."""
    return self.memory_len + self.seq_len + self.max_tokens


def _segments(
  slices: Slices, offsets: Places, config: InstanceConfig, random: RowRandom
) -> tuple[Places, Places]:
  """The length of A and the offset of B, for rows that start at `offsets`."""
  max_tokens, start = config.max_tokens, offsets + config.reuse_len
  before, after = slices.around(start + np.arange(max_tokens + 1))
  is_cut = before[:, 1:max_tokens] == 0
  num_cuts = is_cut.sum(1)
  sentence_end = max_tokens + np.where(before[:, -1] > 0, after[:, -1] + 1, 0)
  cut = 1 + (np.cumsum(is_cut, axis=1) > random.below("cut", num_cuts)[:, None]).argmax(1)
  a_length = np.where(num_cuts > 0, cut, sentence_end)[:, None]
  follows = ((num_cuts > 0) & (random.uniform("follows") < 0.5))[:, None]

  # A random B lies beyond the row and before its memory, going round the slice.
  first = offsets + config.seq_len
  spare = slices.lengths - config.shortest_slice + 1
  drawn, wanted = first + random.below("other text", spare, 1), np.maximum(max_tokens - a_length, 1)
  other = np.maximum(drawn - slices.around(drawn)[0], first)
  other_length = drawn + wanted + slices.around(drawn + wanted - 1)[1] - other

  b_length = np.where(follows, sentence_end[:, None] - a_length, other_length)
  # The longer of the two is trimmed.
  b_kept = np.minimum(b_length, np.maximum(max_tokens - a_length, max_tokens // 2))
  return max_tokens - b_kept, np.where(follows, start + a_length, other)


class Instances:
  """Builds rows, a whole batch at a time."""

  def __init__(self, tokenizer: Tokenizer, config: InstanceConfig) -> None:
    self._tokenizer, self._config = tokenizer, config
    self._end, self._sep, self._cls = (tokenizer.special(role) for role in ("eod", "sep", "cls"))

  @functools.cached_property
  def _starts_a_word(self) -> Bool[np.ndarray, "V"]:
    pieces = self._tokenizer.pieces(np.arange(self._tokenizer.vocab_size))
    return np.array([p in WORD_STARTING_MARKS or p.startswith("<") for p in pieces])

  def reused(self, slices: Slices, offsets: Places, random: RowRandom) -> Columns:
    """The first part of the rows that start at `offsets`."""
    sources = slices.sources(offsets + np.arange(self._config.reuse_len))
    ids = np.where(sources >= 0, slices.stream.corpus.tokens[sources].astype(np.int32), self._end)
    part = self._ordered(slices, ids, sources, self._config.reuse_quota, random)
    return part | {"type_ids": np.zeros_like(ids)}

  def _pair(self, slices: Slices, offsets: Places, random: RowRandom) -> Columns:
    config, columns = self._config, np.arange(self._config.max_tokens + 3)
    a_length, b_offset = _segments(slices, offsets, config, random)
    in_b = columns > a_length
    at = np.where(in_b, b_offset - a_length - 1, offsets + config.reuse_len) + columns
    is_sep, is_cls = (columns == a_length) | (columns == columns[-2]), columns == columns[-1]
    sources = np.where(is_sep | is_cls, -1, slices.sources(at))
    words = slices.stream.corpus.tokens[sources].astype(np.int32)
    ids = np.where(sources >= 0, words, self._end)
    ids = np.where(is_cls, self._cls, np.where(is_sep, self._sep, ids))
    part = self._ordered(slices, ids, sources, config.num_predictions - config.reuse_quota, random)
    part["kinds"][is_sep | is_cls] = TokenKind.FUNCTIONAL
    return part | {"type_ids": (in_b + is_cls.astype(np.int32))}

  def _ordered(
    self, slices: Slices, ids: Places, sources: Places, quota: int, random: RowRandom
  ) -> Columns:
    """One part of the rows, with each token's kind and its rank in the order of prediction."""

    def flipped(x: np.ndarray) -> np.ndarray:  # Spans are drawn in the order of the real text.
      return np.where(slices.is_reversed, x[:, ::-1], x)

    corpus, block = slices.stream.corpus, self._config.permutation_len
    word_starts = corpus.word_starts[sources] | self._starts_a_word[ids] | (sources < 0)
    candidates = Candidates(
      ids=flipped(ids),
      allowed=np.ones(ids.shape, bool),
      word_starts=flipped(word_starts) | (np.arange(ids.shape[1]) == 0),
      budget=np.full(len(ids), quota),
      sources=flipped(sources),
      corpus=corpus,
    )
    chosen = flipped(checked_choice(self._config.masking, candidates, random, quota))
    blocks, within = np.divmod(np.arange(ids.shape[1]), block)
    ranks = blocks * block + np.argsort(random.bits("order", block), axis=1)[:, within]
    kinds = np.where(chosen, TokenKind.TARGET, TokenKind.CONTEXT).astype(np.int8)
    return {"ids": ids, "kinds": kinds, "ranks": ranks.astype(np.int32)}

  def rows(self, slices: Slices, offsets: Places, random: RowRandom) -> Columns:
    """Whole rows. They need no padding."""
    first = self.reused(slices, offsets, random)
    second = self._pair(slices, offsets, RowRandom(random.bits("second part")))
    rows = {name: np.hstack([first[name], second[name]]) for name in first}
    chosen = rows["kinds"] == TokenKind.TARGET
    is_target = np.arange(self._config.num_predictions) < chosen.sum(1)[:, None]
    positions = np.zeros(is_target.shape, np.int32)
    positions[is_target] = np.nonzero(chosen)[1]
    return rows | {
      "target_positions": positions,
      "is_target": is_target,
      "is_reversed": slices.is_reversed[:, 0],
      "segment_ids": np.ones_like(rows["ids"]),
      "keys": random.dropout_keys(),
    }


def _shares(total: int, weights: Sequence[float]) -> Int[np.ndarray, "C"]:
  """Whole numbers that add up to `total`, in proportion to the weights."""
  return np.diff(np.rint(np.cumsum([0, *weights]) / sum(weights) * total)).astype(np.int64)


def _by_corpus(
  numbers: RowNumbers,
  counts: Int[np.ndarray, "C"],
  build: Callable[[int, RowNumbers, RowNumbers], Columns],
) -> Columns:
  """Calls `build(corpus, which rows, their numbers in that corpus)`, and joins the rows."""
  ends = np.cumsum(counts)
  owners = np.searchsorted(ends, numbers, side="right")
  groups = {int(c): np.flatnonzero(owners == c) for c in np.unique(owners)}
  parts = [build(c, which, numbers[which] - ends[c] + counts[c]) for c, which in groups.items()]
  order = np.argsort(np.concatenate(list(groups.values())))
  return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


class ContiguousRows:
  """Row b always reads the same slice of text, and each step goes on where its memory ends."""

  def __init__(
    self,
    streams: Sequence[TokenStream],
    weights: Sequence[float],
    config: InstanceConfig,
    *,
    batch_size: int,
    bidirectional: bool,
    seed: int,
  ) -> None:
    if bidirectional and batch_size % 2:
      raise Error(
        f"batch_size is {batch_size}, but half of the rows read backwards. Make it even, or set "
        "data.bidirectional=False."
      )
    self._streams, self._config, self._seed = streams, config, seed
    self._instances = Instances(streams[0].corpus.tokenizer, config)
    self._num_slices = batch_size // 2 if bidirectional else batch_size
    self._counts = _shares(self._num_slices, weights)
    for stream, count in zip(streams, self._counts, strict=True):
      if not count:
        raise Error(
          f"Each row keeps to one corpus, and batch_size {batch_size} leaves none for "
          f"{stream.corpus.name}. Raise batch_size, or that corpus's weight."
        )
      if len(stream) < count * config.shortest_slice:
        raise Error(
          f"{stream.corpus.name} is too small for batch_size {batch_size}: its {len(stream):,} "
          f"training tokens are cut into {count} slices, and each needs {config.shortest_slice}. "
          "Add text, or lower batch_size or data.seq_len."
        )
    self.rows_per_epoch = math.ceil(sum(map(len, streams)) / config.reuse_len)

  def rows(self, step: int, rows: RowNumbers) -> Columns:
    is_reversed: Bool[np.ndarray, "B"] = rows >= self._num_slices

    def build(corpus: int, which: RowNumbers, numbers: RowNumbers) -> Columns:
      slices = Slices.cut(self._streams[corpus], self._counts[corpus], numbers, is_reversed[which])
      offsets = np.full((len(which), 1), step * self._config.reuse_len)
      return self._instances.rows(slices, offsets, RowRandom.of(self._seed, step, rows[which]))

    return _by_corpus(rows % self._num_slices, self._counts, build)


class HeldOutRows:
  """Fixed rows, spread evenly over the text and read forwards.

  Each brings the parts before it, as `earlier_*`, to make its own memory from. So the score depends
  on neither the batch size nor the state of training.
  """

  def __init__(
    self,
    streams: Sequence[TokenStream],
    weights: Sequence[float],
    config: InstanceConfig,
    most: int,
    seed: int,
  ) -> None:
    for stream in streams:
      if len(stream) < config.shortest_slice:
        raise Error(
          f"The held-out part of {stream.corpus.name} has {len(stream)} tokens, but a row with its "
          f"memory needs {config.shortest_slice}. Raise data.eval_fraction, or lower data.seq_len."
        )
    self._streams, self._config, self._seed = streams, config, seed
    self._instances = Instances(streams[0].corpus.tokenizer, config)
    self.num_rows = min(sum(map(len, streams)) // config.seq_len, most)
    self._counts = _shares(self.num_rows, weights)

  def rows(self, rows: RowNumbers) -> Columns:
    reuse_len, instances = self._config.reuse_len, self._instances

    def build(corpus: int, which: RowNumbers, numbers: RowNumbers) -> Columns:
      stream, zeros = self._streams[corpus], np.zeros_like(numbers)
      slices = Slices.cut(stream, 1, zeros, zeros > 0)
      offsets = numbers[:, None] * len(stream) // self._counts[corpus]
      columns = instances.rows(slices, offsets, RowRandom.of(self._seed, 0, rows[which]))
      earlier = [
        instances.reused(slices, offsets - n * reuse_len, RowRandom.of(self._seed, n, rows[which]))
        for n in range(math.ceil(self._config.memory_len / reuse_len), 0, -1)
      ]
      if earlier:
        columns |= {f"earlier_{key}": np.stack([x[key] for x in earlier], 1) for key in earlier[0]}
      return columns

    return _by_corpus(rows, self._counts, build)
