"""`plmx predict --task masked_lm`: fills the masks that a file's texts already have."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from plmx.data import tables
from plmx.data.tables.records import Options
from plmx.data.task_files.texts import read_unlabelled
from plmx.errors import Error
from plmx.files import PathLike
from plmx.inference.model import Model


def _fill(model: Model, text: str) -> dict[str, Any]:
  own_mask = model.decode([model.tokenizer.special("mask")]).strip()
  first, *rest = re.split(f"{re.escape('[MASK]')}|{re.escape(own_mask)}", text)
  found = model.fill_mask(text) if rest else []
  masks = [found] if len(rest) == 1 else found
  filled = (guesses[0]["token"] + after for guesses, after in zip(masks, rest, strict=True))
  tokens = [[guess["token"] for guess in guesses] for guesses in masks]
  scores = [[round(guess["score"], 4) for guess in guesses] for guesses in masks]
  return {"filled": first + "".join(filled), "tokens": tokens, "scores": scores}


def fill_file(model: Model, path: PathLike, options: Options) -> Iterator[dict[str, Any]]:
  """For each record, its text with the likeliest tokens, and the best guesses for each mask."""
  model.check_fills_masks()
  options = dataclasses.replace(options, labelled=False)
  for example in read_unlabelled(tables.read_table(path, options), options):
    try:
      said = _fill(model, " ".join(example.texts))
    except Error as error:
      raise Error(f"{example.place}: {error}") from None
    yield {"line": example.line, **({} if example.id is None else {"id": example.id}), **said}
