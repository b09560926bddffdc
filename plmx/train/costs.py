"""What a compiled step computes, moves and sends on one device, by the compiler's own counts."""

import math
import re
from typing import Any, NamedTuple

import jax

_COLLECTIVE = re.compile(
  r"= (?P<shapes>.*?) (?P<kind>all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)"
  r"(?P<start>-start)?\((?P<rest>.*)"
)
_SHAPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Cost(NamedTuple):
  flops: float
  bytes_moved: float
  bytes_communicated: float


def _group_size(attributes: str) -> int:
  if found := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
    return int(found[1])
  found = re.search(r"replica_groups=\{\{([\d,]+)\}", attributes)
  return found[1].count(",") + 1 if found else 1 << 20


def bytes_sent(program_text: str, passes: int) -> float:
  """By one device, if each collective runs as a ring. One in the loop runs once for each pass."""
  sent = {}
  for number, found in enumerate(filter(None, map(_COLLECTIVE.search, program_text.splitlines()))):
    sizes = [
      int(bits or 8) / 8 * math.prod(int(n) for n in shape.split(",") if n)
      for bits, shape in _SHAPE.findall(found["shapes"])
    ]
    # These two list their operands and flags beside the result when they start in the background.
    size = max(sizes) if found["start"] and found["kind"] != "all-reduce" else sum(sizes)
    group = _group_size(found["rest"])
    others = (group - 1) / group
    share = {"all-reduce": 2 * others, "reduce-scatter": group - 1, "collective-permute": 1}
    # A collective that overlaps other work is written once for each stage, under one channel.
    channel = re.search(r"channel_id=(\d+)", found["rest"])
    repeats = passes if "/while/body/" in found["rest"] else 1
    key = (channel[1], found["kind"], size) if channel else number
    sent[key] = size * share.get(found["kind"], others) * repeats
  return sum(sent.values())


def of_step(compiled: jax.stages.Compiled, passes: int) -> Cost:
  """The compiler counts a loop's body once. Scaling all by the passes overcounts the optimizer."""
  counts: Any = compiled.cost_analysis()
  sent = bytes_sent(compiled.as_text() or "", passes)
  return Cost(counts["flops"] * passes, counts["bytes accessed"] * passes, sent)
