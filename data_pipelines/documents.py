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


def content_id(text: str) -> str:
  """The id of a document that has none. It does not depend on the file's name or the order."""
  return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
