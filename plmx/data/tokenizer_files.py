"""Reads a tokenizer in the forms that people have them."""

import os
import re
from pathlib import Path

import tokenizers

from plmx import files
from plmx.data import hub
from plmx.data.tokenizer import Tokenizer
from plmx.data.wordpiece import wordpiece_tokenizer
from plmx.errors import Error

_CAPITALISED_PIECE = re.compile(r"(##)?[A-Z][A-Za-z]*")


def load_tokenizer(source: files.PathLike) -> Tokenizer:
  """From a tokenizer.json, a vocab.txt, a folder that holds either, or a Hugging Face id."""
  source = os.fspath(source)
  if Path(source).is_file():
    path, settings = Path(source), hub.model_file(str(Path(source).parent), "tokenizer_config.json")
    return (
      _from_json(path, source)
      if path.suffix == ".json"
      else _from_vocabulary(path, settings, source)
    )
  if found := hub.model_file(source, "tokenizer.json"):
    return _from_json(found, source)
  if found := hub.model_file(source, "vocab.txt"):
    return _from_vocabulary(found, hub.model_file(source, "tokenizer_config.json"), source)
  raise Error(f"{source} has no tokenizer.json or vocab.txt. Give a folder or model that has one.")


def _from_json(path: Path, source: str) -> Tokenizer:
  try:
    return Tokenizer(tokenizers.Tokenizer.from_file(str(path)), source)
  except Exception as error:  # The library raises nothing more specific.
    raise Error(
      f"{path} is not a tokenizer file ({error}). Give a tokenizer.json or vocab.txt."
    ) from None


def _from_vocabulary(path: Path, settings_path: Path | None, source: str) -> Tokenizer:
  try:
    text = path.read_bytes().decode("utf-8-sig")
  except UnicodeDecodeError:
    raise Error(f"{path} is not UTF-8 text. Give a vocab.txt with one word piece a line.") from None
  # Not splitlines() or strip(): the Chinese vocabulary has pieces that hold U+2028.
  pieces = [line.removesuffix("\r") for line in text.rstrip("\r\n").split("\n")]
  settings = files.read_json(settings_path) if settings_path else {}
  lowercase = settings.get("do_lower_case", not any(map(_CAPITALISED_PIECE.fullmatch, pieces)))
  strip_accents = lowercase if settings.get("strip_accents") is None else settings["strip_accents"]
  return wordpiece_tokenizer(
    pieces, lowercase=lowercase, strip_accents=strip_accents, source=source
  )
