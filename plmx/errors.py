"""The exceptions that end a command with a message, and without a traceback."""

import difflib
from collections.abc import Iterable

# What bad input raises from `json.loads` with a look-up of its fields, and from `ast.literal_eval`.
JSON_FAULTS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
LITERAL_FAULTS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Error(Exception):
  """A mistake the user can fix. The message names the place, what was found and the way out."""

  exit_status = 2


class TemporaryError(Error):
  """Nobody's mistake, such as an outage of a bucket. The same command may work later."""

  exit_status = 75  # EX_TEMPFAIL.


def suggestion(name: str, known: Iterable[str]) -> str:
  """A sentence that offers the nearest of the `known` names, or all of them."""
  names = sorted(known)
  nearest = difflib.get_close_matches(name, names, n=1)
  return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."
