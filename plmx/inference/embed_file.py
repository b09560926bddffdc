"""`plmx embed`: a text file to an array, a part at a time."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from plmx import files, log
from plmx.data.text_files import read_lines
from plmx.errors import Error
from plmx.inference.model import load, warn_of_cuts

_LINES_AT_ONCE = 16384  # Enough to fill most batches of every length.


def embed_file(
  source: files.PathLike, data: Path, output: Path, pooling: str | None, attention: Any = None
) -> dict[str, Any]:
  """Row n of the array is line n of the file, blank lines included."""
  total = blank = cut = 0
  for line in read_lines(data):  # A fault in the file shows now, not hours from now.
    total, blank = total + 1, blank + (not line.strip())
  if blank == total:
    raise Error(f"{data} has no text. Give a file with one text on each line.")
  if blank:
    log.warn(f"{data} has {blank:,} blank line(s). Each gets the vector of an empty text.")
  with files.new_file(output) as draft:
    model = load(source, attention=attention)
    chosen, lines = model.pooling(pooling), read_lines(data)
    shape = (total, model.config.hidden_size)
    vectors = np.lib.format.open_memmap(draft, "w+", np.float32, shape)
    for start in range(0, total, _LINES_AT_ONCE):
      texts = list(itertools.islice(lines, _LINES_AT_ONCE))
      vectors[start : start + _LINES_AT_ONCE], more = model.embed_counting_cuts(texts, chosen)
      cut += more
    vectors.flush()
  warn_of_cuts(cut, total, chosen)
  return {
    "output": str(output),
    "examples": total,
    "dimensions": shape[1],
    "pooling": chosen.kind,
    "normalized": chosen.normalize,
    "truncated": cut,
  }
