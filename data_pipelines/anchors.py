"""`plmx anchors` and `plmx link`: an anchor dictionary from linked text, and linked text from it.

The filters are TAGME's, as Hasibi et al. (2016) reproduced them.
"""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plmx import files, log
from plmx.data.corpus import hash_id
from plmx.data.knowledge.linker import IDEOGRAPHS, Linker, Matcher, Sense, as_anchor
from plmx.data.knowledge.store import read_names
from plmx.data.text_files import Source
from plmx.data_pipelines.documents import Document
from plmx.data_pipelines.readers import RawInputs
from plmx.errors import Error

_MOST_WORDS, _LEAST_LINKS = 6, 2
_LEAST_LINK_PROBABILITY, _LEAST_PRIOR = 0.001, 0.02
_HELD_OUT_EVERY, _MOST_HELD_OUT = 10, 2000
_THRESHOLDS = (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
_WORD = re.compile(rf"[{IDEOGRAPHS}](?: [{IDEOGRAPHS}])?|\w+")


def _is_usable(anchor: str) -> bool:
  words = _WORD.findall(anchor)
  return 0 < len(words) <= _MOST_WORDS and len(anchor) > 1 and not "".join(words).isdecimal()


def _senses(counts: Mapping[str, int], link_probability: float) -> list[Sense]:
  total = sum(counts.values())
  ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
  senses = [Sense(entity, count / total, link_probability) for entity, count in ordered]
  return [sense for sense in senses if sense.prior >= _LEAST_PRIOR]


def score(linker: Linker, documents: Iterable[Document]) -> dict[str, float]:
  """A link is right if the document has a mention with its offsets and its entity."""
  hits = found = gold = 0
  for document in documents:
    links = {(link.start, link.end, link.entity) for link in linker(document.text)}
    hits += len(links.intersection(document.mentions))
    found, gold = found + len(links), gold + len(document.mentions)
  shares = {"precision": (hits, found), "recall": (hits, gold), "f1": (2 * hits, found + gold)}
  return {name: part / max(whole, 1) for name, (part, whole) in shares.items()}


class _Counts:
  """What a first pass over linked documents finds. Some are held out, to be tested on."""

  def __init__(self, inputs: RawInputs) -> None:
    self.dropped: collections.Counter[str] = collections.Counter()
    self.targets: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    self.linking: collections.Counter[str] = collections.Counter()  # Documents, by anchor.
    self.redirects: dict[str, str] = {}
    self.held_out: dict[str, Document] = {}
    for document in inputs.documents(self.dropped):
      if document.redirect:
        self.redirects[document.id] = document.redirect
      elif hash_id(document.id) % _HELD_OUT_EVERY == 0 and len(self.held_out) < _MOST_HELD_OUT:
        self.held_out[document.id] = document
      else:
        anchors = [as_anchor(document.text[m.start : m.end]) for m in document.mentions]
        self.linking.update(set(anchors))
        for anchor, mention in zip(anchors, document.mentions, strict=True):
          self.targets[anchor][mention.entity] += 1

  def resolved(self, anchor: str) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for entity, count in self.targets[anchor].items():
      counts[self.redirects.get(entity, entity)] += count
    return counts

  def tests(self) -> list[Document]:
    return [
      d._replace(
        mentions=[m._replace(entity=self.redirects.get(m.entity, m.entity)) for m in d.mentions]
      )
      for d in self.held_out.values()
    ]


def _from_links(inputs: RawInputs) -> tuple[Linker, dict[str, Any]]:
  counts = _Counts(inputs)
  anchors = [a for a, to in counts.targets.items() if to.total() >= _LEAST_LINKS and _is_usable(a)]
  if not anchors:
    raise Error(
      f"{inputs.name} has no words that are a mention {_LEAST_LINKS} times. Give a Wikipedia dump "
      "or JSON Lines with `mentions`, or add --names for a table of names."
    )
  log.info(f"Counting the documents that hold each of {len(anchors):,} anchors.")
  matcher, holding = Matcher(anchors), collections.Counter[str]()
  for document in inputs.documents(collections.Counter()):
    if document.id not in counts.held_out:
      holding.update({anchor for anchor, _, _ in matcher.matches(document.text)})
  # A mention that ends inside a word is a link, though the document does not hold it as words.
  shares = {a: counts.linking[a] / max(holding[a], counts.linking[a]) for a in anchors}
  senses = {
    a: _senses(counts.resolved(a), p) for a, p in shares.items() if p >= _LEAST_LINK_PROBABILITY
  }
  senses = {anchor: some for anchor, some in senses.items() if some}
  tuning, testing = (counts.tests()[half::2] for half in (0, 1))
  threshold = max(_THRESHOLDS, key=lambda t: score(Linker(senses, t), tuning)["f1"])
  linker = Linker(senses, threshold)
  scores = score(linker, testing) if testing else {}
  return linker, {"held_out_documents": len(testing), **scores, "dropped": dict(counts.dropped)}


def _from_names(
  paths: Sequence[files.PathLike], encoding: str | None
) -> tuple[Linker, dict[str, Any]]:
  targets: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
  for path in paths:
    for name, entity in read_names(Source(path, encoding)):
      targets[as_anchor(name)][" ".join(entity.split())] += 1
  senses = {a: some for a, to in targets.items() if _is_usable(a) and (some := _senses(to, 1.0))}
  if not senses:
    raise Error(f"{paths[0]} has no usable name. Give a name and its id on each line.")
  return Linker(senses, 0.0), {"dropped": {"unusable_names": len(targets) - len(senses)}}


def build_dictionary(
  inputs: Sequence[files.PathLike], output: files.PathLike, names: bool = False, **options: Any
) -> dict[str, Any]:
  with files.new_folder(output) as folder:
    if names:
      linker, more = _from_names(inputs, options.get("encoding"))
    else:
      linker, more = _from_links(RawInputs(inputs, **options))
    entities = {sense.entity for some in linker.senses.values() for sense in some}
    summary = {"anchors": len(linker.senses), "entities": len(entities)}
    summary |= {"threshold": linker.threshold, **more}  # type: ignore[dict-item]
    linker.write(folder, summary)
  return summary


def link_documents(
  linker: Linker, inputs: Sequence[files.PathLike], output: files.PathLike, **options: Any
) -> dict[str, Any]:
  """Writes the documents as JSON Lines. The mentions that they have stay, and more are added."""
  dropped, totals = collections.Counter[str](), collections.Counter[str]()
  with files.new_file(Path(output)) as draft, open(draft, "w", encoding="utf-8") as file:
    for document in RawInputs(inputs, **options).documents(dropped):
      if not document.text.strip():
        dropped["redirects" if document.redirect else document.if_empty] += 1
        continue
      is_taken = bytearray(len(document.text))
      for start, end, _ in document.mentions:
        is_taken[start:end] = b"\1" * (end - start)
      added = [x for x in linker(document.text) if not any(is_taken[x.start : x.end])]
      spans = sorted([*document.mentions, *((x.start, x.end, x.entity) for x in added)])
      mentions = [dict(zip(("start", "end", "entity"), span, strict=True)) for span in spans]
      record = {name: getattr(document, name) for name in ("id", "title", "text", "links")}
      print(files.to_json(record | {"mentions": mentions}), file=file)
      totals.update(documents=1, documents_with_mentions=bool(spans), mentions=len(spans))
      totals.update(added_mentions=len(added))
  if not totals["mentions"]:
    log.warn("No entity was found. Lower --threshold, or build the dictionary from a closer text.")
  return {"documents": 0, **{name: int(n) for name, n in totals.items()}, "dropped": dict(dropped)}
