"""From raw text to a tagger's words, and from their tags to entities.

Entities follow from tags in the BIO, BIOES, BILOU, BMES and IO schemes, by conlleval's rules.
The ONNX export of a tagger gets a copy of this file, so it imports no code of plmx.
"""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from plmx.data.scripts import HAN

Span = tuple[int, int]  # Characters; the end is exclusive.
OUTSIDE = "O"
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}
_UNNAMED = "entity"  # The type of a bare B or I.


@functools.cache
def _word_splitter(isolates_ideographs: bool) -> Any:
  import tokenizers

  splitters = tokenizers.pre_tokenizers
  if not isolates_ideographs:
    return splitters.BertPreTokenizer()
  ideographs = splitters.Split(tokenizers.Regex(HAN.pattern), "isolated")
  return splitters.Sequence([splitters.BertPreTokenizer(), ideographs])


def _characters(text: str) -> list[Span]:
  """An accent or a Korean letter that is stored apart stays with what it composes."""
  spans: list[Span] = []
  for n in range(len(text)):
    if spans and len(unicodedata.normalize("NFC", text[spans[-1][0] : n + 1])) == 1:
      spans[-1] = spans[-1][0], n + 1
    else:
      spans.append((n, n + 1))
  return spans


def cut(text: str, units: str | None) -> list[Span]:
  """The words, by the value of `data.units`."""
  if units == "spaces":
    return [found.span() for found in re.finditer(r"[^\s\x02]+", text)]
  if units in ("characters", "characters_and_spaces"):
    return [s for s in _characters(text) if units != "characters" or not text[s[0]].isspace()]
  spans = [span for _, span in _word_splitter(units != "chinese_words").pre_tokenize_str(text)]
  if units != "chinese_words":
    return spans
  import rjieba

  return [(at + a, at + b) for at, end in spans for _, a, b in rjieba.tokenize(text[at:end])]


class Entity(NamedTuple):
  type: str
  start: int  # Words.
  stop: int


def parse(tag: str) -> tuple[str, str]:
  """The tag's role (B, I, E, S or O) and its type. A type alone continues an entity."""
  if tag in (OUTSIDE, "-"):  # Naver's Korean set has the dash.
    return OUTSIDE, ""
  if tag[:1] in _ROLES and tag[1:2] in ("", "-", "_"):
    return _ROLES[tag[0]], tag[2:] or _UNNAMED
  if tag[-2:-1] in ("-", "_") and tag[-1] in "BIES":  # The role last, as in PER-B.
    return tag[-1], tag[:-2]
  return "I", tag


def mark_no_spans(labels: Sequence[str]) -> bool:
  """Whether these tags class every word by itself, as parts of speech do."""
  return OUTSIDE not in labels and 2 * sum(parse(tag)[1] == tag for tag in labels) > len(labels)


def entities(tags: Sequence[str]) -> list[Entity]:
  """A tag that continues nothing opens an entity."""
  found: list[Entity] = []
  is_open = False
  for n, (role, kind) in enumerate(map(parse, tags)):
    if is_open and role in "IE" and kind == found[-1].type:
      found[-1] = found[-1]._replace(stop=n + 1)
    elif role != OUTSIDE:
      found.append(Entity(kind, n, n + 1))
    is_open = role in "BI"
  return found


def spelt_out(
  found: Sequence[Entity], text: str, words: Sequence[Span], scores: Sequence[float]
) -> list[dict[str, Any]]:
  """Each entity with its characters in `text`, and the mean of its words' `scores`."""
  results = []
  for kind, first, stop in found:
    # A model that tags spaces too may give an entity one at its edge.
    if inside := [(start, end) for start, end in words[first:stop] if text[start:end].strip()]:
      start, end = inside[0][0], inside[-1][1]
      where = {"text": text[start:end], "type": kind, "start": start, "end": end}
      results.append(where | {"score": float(sum(scores[first:stop]) / (stop - first))})
  return results
