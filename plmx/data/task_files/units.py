"""What a tagger's words are. Raw text must be cut as its training data was."""

import collections
import re
from collections.abc import Iterable
from typing import Any

from plmx.data import tagging
from plmx.data.scripts import HAN
from plmx.data.tagging import Span
from plmx.errors import Error

# Kana, Thai, Lao, Burmese and Khmer, whose words only a dictionary can find.
_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
_KOREAN_PARTICLES = ("은", "는", "을", "를")
_ENDS_IN_A_MARK = re.compile(r".*\w[.,!?]")


def find(words: Iterable[str]) -> str:
  """The value of `data.units` that these words of a training set show."""
  counts = collections.Counter(words)

  def share(test: Any) -> float:
    return sum(count for word, count in counts.items() if test(word)) / max(counts.total(), 1)

  if share(lambda word: len(word) <= 1) > 0.99:
    return "characters_and_spaces" if counts[""] else "characters"
  if share(_UNSPACED.search) > 0.2 or share(_KOREAN_PARTICLES.__contains__) > 0.03:
    return "given"
  if share(lambda word: len(HAN.findall(word)) > 1) > 0.1:
    return "chinese_words"
  return "spaces" if share(_ENDS_IN_A_MARK.fullmatch) > share({*".,!?"}.__contains__) else "words"


def cut(text: str, units: str | None, place: str) -> list[Span]:
  if units == "given":
    raise Error(
      f"{place} is raw text, but the model was trained on words or morphemes that plmx cannot find "
      "in it. Give them as a list called tokens, or with spaces between them and --units spaces."
    )
  return tagging.cut(text, units)
