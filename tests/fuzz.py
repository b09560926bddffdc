"""Feeds each parser mutated files. It may read or refuse them, but not crash, hang or swell.

python -m tests.fuzz --seconds 120 [--only mediawiki.xml ...]
"""

import argparse
import contextlib
import io
import itertools
import json
import random
import re
import resource
import signal
import tempfile
import time
import traceback
from pathlib import Path

import plmx
from tests.fuzz_readers import READERS

LONGEST_SECONDS, MOST_GROWTH_KIB, PUMPED_BYTES = 3, 500_000, 100_000
SECONDS_PER_LINE = 1e-4  # Pumping can make 50,000 rows, and reading those once is no hang.
ADDRESS_SPACE = 6 << 30  # So that a parser which swells gets a MemoryError, and the machine lives.
MARKS = [*"\"'\\\t\n\r ,;|<>&[]{}=#-.\0\x01\x02\ufeff\u2028²٣İ猫", "\\ud800", "1" * 5000, "&#"]
VALUES = ["null", "true", "-1", "0.5", "1e999", "NaN", "9" * 400, '""', '"\\ud800"', "[]", "{}"]
VALUES += ["[[]]", "[null]", '{"text": 1}', '"²"', '"{[]: 1}"', '"a\\nb\\tc"', "[1, 2, 3]"]
JSON_VALUE = re.compile(rb'"[^"]*"|\d+|\[[^\[\]]*\]|\{[^{}]*\}')


def mutated(content, rng, pumps):
  """Pumping repeats a few bytes many times, which shows deep recursion and quadratic time."""
  for _ in range(rng.choice([1, 1, 2, 4])):
    start = rng.randint(0, len(content))
    stop, other = start + rng.choice([0, 1, 1, 3, 20]), rng.randint(0, len(content))
    new = rng.choice(
      [
        b"",
        rng.randbytes(1),
        rng.choice(MARKS).encode(),
        content[other : other + rng.randint(1, 30)],
      ]
    )
    if rng.random() < 0.4 and (found := JSON_VALUE.search(content, start)):
      (start, stop), new = found.span(), rng.choice(VALUES).encode()
    content = content[:start] + new + content[stop:]
  if rng.random() < pumps:
    start = rng.randint(0, len(content))
    part = content[start : start + rng.choice([1, 1, 2, 3, 5, 9, 14, 30])] or b" "
    content = content[:start] + part * (PUMPED_BYTES // len(part)) + content[start:]
  return content


def cases(name, seed, pumps=0.0):
  starts, rng = READERS[name][1], random.Random(seed)
  with tempfile.TemporaryDirectory() as folder:
    starts = list(starts(Path(folder))) if callable(starts) else starts
  starts = [start.encode() if isinstance(start, str) else start for start in starts]
  return starts, (mutated(rng.choice(starts), rng, pumps) for _ in itertools.count())


def is_read(name, content):
  with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
    Path(folder, name).write_bytes(content)
    try:
      READERS[name][0](Path(folder, name))
    except plmx.Error as error:
      if isinstance(error.__context__, MemoryError):
        raise
      return False
  return True


class Hang(BaseException):
  """Not an `Exception`, which a reader might catch."""


def _hang(*_):
  raise Hang


def _peak():
  return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def fuzz(name, seconds, seed, keep):
  """Writes the first input that fails at each line into `keep`."""
  signal.signal(signal.SIGVTALRM, _hang)
  starts, contents = cases(name, seed, pumps=0.05)
  assert all(is_read(name, start) for start in starts)
  end, faults, tried, read = time.process_time() + seconds, {}, 0, 0
  while time.process_time() < end:
    content, before, tried = next(contents), _peak(), tried + 1
    allowed = LONGEST_SECONDS + SECONDS_PER_LINE * content.count(b"\n")
    signal.setitimer(signal.ITIMER_VIRTUAL, allowed)
    try:
      read += is_read(name, content)
      assert _peak() - before < MOST_GROWTH_KIB
    except (Exception, Hang) as error:
      frames = traceback.extract_tb(error.__traceback__)
      last = [f for f in frames if "/lib/python" not in f.filename and f.name != "_hang"][-1]
      fault = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"
      if fault not in faults:
        faults[fault] = str(keep / f"{len(faults)}-{name}")
        Path(faults[fault]).write_bytes(content)
    finally:
      signal.setitimer(signal.ITIMER_VIRTUAL, 0)
  return {"file": name, "tried": tried, "read": read, "faults": faults}


if __name__ == "__main__":
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--seconds", type=float, default=120, help="of CPU time for each parser")
  parser.add_argument("--seed", type=int, default=0)
  parser.add_argument("--only", nargs="+", choices=READERS, default=list(READERS))
  arguments, keep = parser.parse_args(), Path(tempfile.mkdtemp(prefix="plmx-fuzz-"))
  resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
  for name in arguments.only:
    print(json.dumps(fuzz(name, arguments.seconds, arguments.seed, keep)), flush=True)
  raise SystemExit(any(keep.iterdir()))
