"""What every reader yields."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple


class Mention(NamedTuple):
  """Character offsets into the text, end exclusive."""

  start: int
  end: int
  entity: str


class Document(NamedTuple):
  id: str
  text: str
  title: str = ""
  links: Sequence[str] = ()
  mentions: Sequence[Mention] = ()
  series: str = ""  # If set, this replaces any earlier record with the same series and id.
  redirect: str = ""  # The id that this one stands for.
  if_empty: str = "empty_documents"  # What the summary counts it as if it has no text.


class Dropped(NamedTuple):
  """Something left out, and the summary's name for that. With a `fault`, it is a user's mistake."""

  reason: str
  fault: str = ""


Record = Document | Dropped


def bad_record(place: str, problem: object) -> Dropped:
  return Dropped("bad_records", f"{place}: {problem}.")


def content_id(text: str) -> str:
  """The id of a document that has none. It does not depend on the file's name or the order."""
  return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
