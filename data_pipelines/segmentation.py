"""Sentence boundaries for English and Chinese, and jieba's word boundaries."""

import re
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

_LONGEST_SENTENCE = 10_000  # Characters. Tokenizing takes memory in proportion.
_LINE = re.compile(r"\S[^\n]*")
# One set of characters comes first, which makes the search several times quicker.
_ENDING = re.compile(
  r"[.!?。！？](?:(?<=[。！？])[。！？]*[”’」』）》]*"
  r"|(?<=[\u4e00-\u9fff][!?])[!?]*[”’」』）》]*"
  r"""|(?<![.!?]{2})[.!?]*+["'”’)\]]*(?=\s+["'“‘(\[]?(?P<next>\w)))"""
)
_ABBREVIATION = re.compile(
  r"(?:^|[\s(.])(?:[A-Z]|Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Lt|Col|Rev|No|Nos|Vol|Fig|Figs|Eq|Ref"
  r"|al|ca?|cf|vs|pp?|e\.g|i\.e|approx)$"
)


def _sentences(text: str) -> Iterator[tuple[int, int]]:
  for line in _LINE.finditer(text):
    start, stop = line.start(), line.start() + len(line[0].rstrip())
    for ending in _ENDING.finditer(text, start, stop):
      if ending["next"] and (
        ending["next"].islower()
        or (
          ending[0] == "."
          and _ABBREVIATION.search(text[max(start, ending.start() - 8) : ending.start()])
        )
      ):
        continue
      yield start, ending.end()
      start = ending.end()
    if start < stop:
      yield start, stop


def split_sentences(text: str) -> Iterator[tuple[int, int]]:
  """Each sentence's character range. A line break always ends a sentence.

  The space between two sentences goes to the second, since byte-level vocabularies spell it there.
  """
  for start, stop in _sentences(text):
    while stop - start > _LONGEST_SENTENCE:
      space = text.rfind(" ", start + 1, start + _LONGEST_SENTENCE)
      cut = space if space > 0 else start + _LONGEST_SENTENCE
      yield start, cut
      start = cut
    yield start, stop


def jieba_word_ends(text: str) -> Int[np.ndarray, "W"]:
  """The character offset at which each word ends, in jieba's default mode."""
  import rjieba  # Loads its dictionary, which English text never needs.

  return np.cumsum(np.fromiter(map(len, rjieba.cut(text)), np.int64))
