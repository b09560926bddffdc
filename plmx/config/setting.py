"""What plmx knows about one config key."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from plmx import plugins


class Rule(NamedTuple):
  holds: Callable[[Any], bool]
  words: str  # Completes "it must be ...".


def one_of(*values: str) -> Rule:
  return Rule(lambda value: value in values, f"one of {', '.join(values)}")


def own_or_one_of(*values: str) -> Rule:
  words = f"one of {', '.join(values)}, or your own"
  return Rule(lambda value: plugins.is_custom(value) or value in values, words)


def at_least(bound: int) -> Rule:
  return Rule(lambda value: bound <= value < math.inf, f"at least {bound}")


POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
FRACTION = Rule(lambda value: 0 <= value <= 1, "from 0 to 1")
SHARE = Rule(lambda value: 0 < value < 1, "above 0 and below 1")
BELOW_ONE = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")


UNCHANGED: Any = object()


@dataclasses.dataclass(frozen=True)
class Setting:
  kind: type  # `object` is a string or a Python object: a path, or one of the open lists.
  default: Any  # None also means that the key may be left unset.
  meaning: str
  rule: Rule | None = None
  may_change: bool = False  # Whether a resumed run may have another value.
  is_code: bool = False  # Whether the value may be the user's own code, which a run fingerprints.
  # If the key is new, or its default has changed: what a run folder of version 1 resumes with.
  in_version_1: Any = UNCHANGED
