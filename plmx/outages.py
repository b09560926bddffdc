"""Faults that pass by themselves: which they are, and how long a request to a bucket waits one out.

Tensorstore, which moves a checkpoint's arrays, tries for about a quarter of an hour. gcsfs moves
all else, orbax's small files too, and gives up after half a minute, which no option changes.
"""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable

import aiohttp
from google.api_core import exceptions as api_errors
from google.auth import exceptions as auth_errors

from plmx import log
from plmx.errors import TemporaryError

PATIENCE_SECONDS = 300.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 32.0
_QUIET_TRIES = 3
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Outage(Exception):
  """No OSError, which gcsfs would take for a missing folder, and none that it would try again."""


_PASSING_TYPES = (
  Outage,
  TemporaryError,
  TimeoutError,
  ConnectionError,
  aiohttp.ClientConnectionError,
  aiohttp.ClientPayloadError,
  auth_errors.TransportError,
  api_errors.RetryError,
  api_errors.ServerError,
  api_errors.TooManyRequests,
)
# Tensorstore and JAX have one type for all faults, and gcsfs has one for a batch of deletions.
_PASSING_TEXT = re.compile(
  r'\b(UNAVAILABLE|DEADLINE_EXCEEDED): |All \d+ retry attempts failed|"code": (408|429|5\d\d)'
)


def is_passing(error: BaseException | None) -> bool:
  """Whether `error`, or one that led to it, is such a fault."""
  if error is None or isinstance(error, aiohttp.ClientSSLError):
    return False
  if isinstance(error, _PASSING_TYPES) or _PASSING_TEXT.search(str(error)):
    return True
  if isinstance(error, auth_errors.GoogleAuthError) and error.retryable:
    return True
  return is_passing(error.__cause__ or error.__context__)


async def retry(
  request: aiohttp.ClientRequest,
  send: Callable[[aiohttp.ClientRequest], Awaitable[aiohttp.ClientResponse]],
) -> aiohttp.ClientResponse:
  """A middleware for gcsfs's HTTP client, with exponential backoff."""
  deadline, tries = time.monotonic() + PATIENCE_SECONDS, 0
  while True:
    try:
      response = await send(request)
      if response.status not in _PASSING_STATUSES:
        return response
      response.close()
      fault = f"{response.status} {response.reason}"
    except aiohttp.ClientError as error:
      if not is_passing(error):
        raise
      fault = f"{type(error).__name__}: {error}"
    if time.monotonic() > deadline:
      raise Outage(f"{fault}, for {PATIENCE_SECONDS:.0f} s")
    pause = min(_FIRST_PAUSE_SECONDS * 2**tries, _LONGEST_PAUSE_SECONDS)
    tries += 1
    if tries == _QUIET_TRIES:
      log.warn(f"A bucket does not answer ({fault}). plmx tries for {PATIENCE_SECONDS:.0f} s.")
    await asyncio.sleep(pause * random.uniform(0.5, 1))  # So that hosts do not ask all at once.
