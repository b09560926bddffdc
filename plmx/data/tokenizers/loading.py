"""Reads a tokenizer in the forms that people have them."""

import os
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from plmx import files
from plmx.data import hub
from plmx.data.tokenizers import Conventions, Tokenizer, casing, hf_classes, sentence_pieces
from plmx.data.tokenizers.hf_settings import Settings, read_settings
from plmx.data.tokenizers.wordpiece import wordpiece_tokenizer
from plmx.errors import Error

_SENTENCE_PIECES = ("spiece.model", "spm.model", "sentencepiece.bpe.model")
_NAMES = ("tokenizer.json", "vocab.txt", *_SENTENCE_PIECES, "vocab.json")
_OF_OUR_FOLDERS = ("model.json", "manifest.json")  # A run or an export, and a corpus.


def load_tokenizer(source: files.PathLike, *, has_weights: bool = False) -> Tokenizer:
  """From one of the files in `_NAMES`, a folder that holds one, or a Hugging Face id.

  If it `has_weights` that were trained elsewhere, it must give the ids of transformers. Otherwise
  the tokenizer.json of a class that plmx does not know is as good a vocabulary as any.
  """
  source = home = os.fspath(source)
  if Path(source).is_file():
    path, home = Path(source), str(Path(source).parent)
    if _is_whole(path):
      return _from_json(path, source)
  elif found := next(filter(None, (hub.model_file(source, name) for name in _NAMES)), None):
    path = found
  else:
    raise Error(f"{source} has none of {', '.join(_NAMES)}. Give a folder or model that has one.")
  settings = read_settings(home)
  if _is_whole(path) and not has_weights and not hf_classes.is_known(settings):
    return _from_json(path, source)
  hf_classes.check(settings)
  tokenizer = hf_classes.apply(settings, _from_file(path, home, settings, source))
  is_bare = hf_classes.is_generic(settings) and "do_lower_case" not in settings.values
  if is_bare and path.suffix != ".json" and path.name != "sentencepiece.bpe.model":
    casing.announce(tokenizer.backend, source)
  if not has_weights and any(Path(home, name).is_file() for name in _OF_OUR_FOLDERS):
    # Its weights or its tokens were made with the markers that it lists, and with no others.
    markers = tuple(token.content for token in settings.extra)
    return Tokenizer(tokenizer.backend, source, tokenizer.conventions._replace(markers=markers))
  return tokenizer


def _is_whole(path: Path) -> bool:
  return path.suffix == ".json" and not path.name.endswith("vocab.json")


def _from_file(path: Path, home: str, settings: Settings, source: str) -> Tokenizer:
  if _is_whole(path):
    return _from_json(path, source)
  if path.suffix == ".json":
    merges = hub.model_file(home, path.name.replace("vocab.json", "merges.txt"))
    return _from_merges(path, merges, settings.values, source)
  if path.suffix == ".model":
    return sentence_pieces.from_file(path, settings.values, source)
  return _from_vocabulary(path, settings, source)


def _from_json(path: Path, source: str) -> Tokenizer:
  try:
    backend = tokenizers.Tokenizer.from_file(str(path))
  except Exception as error:  # The library raises nothing more specific.
    raise Error(
      f"{path} is not a tokenizer file ({error}). Give a tokenizer.json or vocab.txt."
    ) from None
  cuts_left = (backend.truncation or {}).get("direction") == "left"
  return Tokenizer(backend, source, Conventions(cuts_left=cuts_left))


def _from_merges(
  path: Path, merges: Path | None, settings: dict[str, Any], source: str
) -> Tokenizer:
  """RoBERTa's byte-level BPE."""
  if merges is None:
    raise Error(f"{path} has no merges.txt beside it. Copy that too, or give a tokenizer.json.")
  try:
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(path), str(merges)))
  except Exception as error:  # The library raises nothing more specific.
    raise Error(f"{path} and {merges} are no BPE vocabulary ({error}). Copy them again.") from None
  add_space = bool(settings.get("add_prefix_space"))
  backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_space)
  backend.decoder = decoders.ByteLevel()
  tokenizer = Tokenizer(backend, source)
  backend.post_processor = processors.RobertaProcessing(
    ("</s>", tokenizer.special("sep")),
    ("<s>", tokenizer.special("cls")),
    add_prefix_space=add_space,
  )
  special = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
  backend.add_special_tokens(
    [
      tokenizers.AddedToken(piece, lstrip=piece == "<mask>", special=True)
      for piece in special
      if backend.token_to_id(piece) is not None
    ]
  )
  return tokenizer


def _from_vocabulary(path: Path, settings: Settings, source: str) -> Tokenizer:
  try:
    text = path.read_bytes().decode("utf-8-sig")
  except UnicodeDecodeError:
    raise Error(f"{path} is not UTF-8 text. Give a vocab.txt with one word piece a line.") from None
  # Not splitlines() or strip(): the Chinese vocabulary has pieces that hold U+2028.
  pieces = [line.removesuffix("\r") for line in text.rstrip("\r\n").split("\n")]
  values = settings.values
  lowercase = values.get("do_lower_case", not casing.has_capitals(pieces))
  keeps_accents = "do_lower_case" not in values and casing.has_accents(pieces)
  strip_accents = values.get("strip_accents", lowercase and not keeps_accents)
  tokenizer = wordpiece_tokenizer(
    pieces, lowercase=lowercase, strip_accents=strip_accents, source=source, roles=settings.roles
  )
  tokenizer.backend.normalizer.handle_chinese_chars = values.get("tokenize_chinese_chars", True)
  return tokenizer
