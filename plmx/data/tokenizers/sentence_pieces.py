"""A SentencePiece model, unigram or BPE, as a tokenizer that gives the same ids."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from plmx.data.tokenizers import Tokenizer, casing
from plmx.errors import Error

# For one segment and for two, by the class token that the vocabulary has.
_TEMPLATES = {
  "<cls>": ("$A <sep> <cls>:2", "$A <sep> $B:1 <sep>:1 <cls>:2"),
  "[CLS]": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
  "<s>": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
}
_ENDS_IN_DIGIT_AND_COMMA = re.compile(r"\d,$")


def parse(serialized: bytes) -> Any:
  """The ModelProto that a model file holds."""
  from sentencepiece import sentencepiece_model_pb2

  messages: Any = sentencepiece_model_pb2  # Its classes are made as it is imported.
  return messages.ModelProto.FromString(serialized)


def text_steps(*, lowercase: bool, strip_accents: bool) -> list[normalizers.Normalizer]:
  """What XLNet and ALBERT do to text before SentencePiece sees it."""
  steps: list[normalizers.Normalizer] = [normalizers.Replace(mark, '"') for mark in ("``", "''")]
  steps += [normalizers.NFKD(), normalizers.StripAccents()] * strip_accents
  return steps + [normalizers.Lowercase()] * lowercase


def _model(proto: Any, scores: dict[str, float], unknown: str) -> models.Model:
  ids = {piece: index for index, piece in enumerate(scores)}
  byte_fallback = proto.trainer_spec.byte_fallback
  if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
    return models.Unigram(list(scores.items()), ids[unknown], byte_fallback)
  # SentencePiece stores no merges: it joins the neighbours whose union scores highest.
  learned = [piece.piece for piece in proto.pieces if piece.type == piece.NORMAL]
  merges = [
    (piece[:cut], piece[cut:])
    for piece in sorted(learned, key=lambda piece: -scores[piece])
    for cut in range(1, len(piece))
    if piece[:cut] in ids and piece[cut:] in ids
  ]
  return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback)


def convert(
  proto: Any, steps: list[normalizers.Normalizer], source: str, splits_commas: bool = True
) -> Tokenizer:
  """The tokenizer that applies `steps`, then the model's own normalisation, then the model."""
  scores = {piece.piece: piece.score for piece in proto.pieces}
  special = [
    p.piece for p in proto.pieces if p.type in (p.UNKNOWN, p.CONTROL) or p.piece == "<eop>"
  ]
  unknown = next(piece.piece for piece in proto.pieces if piece.type == piece.UNKNOWN)
  class_token = next((token for token in _TEMPLATES if token in scores), "<s>")
  if class_token == "<s>":  # fairseq numbers its own symbols first, and the mask last.
    special = ["<s>", "<pad>", "</s>", unknown, "<mask>"]
    ordinary = {piece: score for piece, score in scores.items() if piece not in special}
    scores = dict.fromkeys(special[:4], 0.0) | ordinary | {"<mask>": 0.0}
  elif splits_commas and proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
    # XLNet and ALBERT split the comma off such a piece. A low score keeps it from being chosen.
    scores = {p: s - 100 if _ENDS_IN_DIGIT_AND_COMMA.search(p) else s for p, s in scores.items()}

  backend = tokenizers.Tokenizer(_model(proto, scores, unknown))
  if rules := proto.normalizer_spec.precompiled_charsmap:
    steps = [*steps, normalizers.Precompiled(rules)]
  backend.normalizer = normalizers.Sequence(steps)
  backend.pre_tokenizer = pre_tokenizers.Sequence(
    [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
  )
  backend.decoder = decoders.Metaspace()
  backend.add_special_tokens(special)
  single, pair = _TEMPLATES[class_token]
  used = sorted({word.partition(":")[0] for word in single.split()} - {"$A"})
  if missing := [token for token in used if token not in scores]:
    raise Error(f"The vocabulary of {source} lacks {missing[0]}. Use one made for an encoder.")
  backend.post_processor = processors.TemplateProcessing(
    single=single, pair=pair, special_tokens=[(token, backend.token_to_id(token)) for token in used]
  )
  return Tokenizer(backend, source)


def from_file(path: Path, settings: Mapping[str, Any], source: str) -> Tokenizer:
  """A spiece.model (XLNet, ALBERT), spm.model (DeBERTa) or sentencepiece.bpe.model (XLM-R)."""
  from google.protobuf.message import DecodeError

  try:
    proto = parse(path.read_bytes())
  except DecodeError:
    proto = parse(b"")
  spec, pieces = proto.trainer_spec, {piece.piece for piece in proto.pieces}
  if not proto.HasField("normalizer_spec") or spec.model_type not in (spec.UNIGRAM, spec.BPE):
    raise Error(f"{path} is not a whole SentencePiece unigram or BPE model. Copy it again.")
  if path.name == "spm.model" and "[CLS]" in pieces:
    return convert(proto, [], source, splits_commas=False)
  if pieces & {"<cls>", "[CLS]"}:
    lowercase = settings.get("do_lower_case", not casing.has_capitals(pieces))
    strip_accents = not settings.get("keep_accents", casing.has_accents(pieces))
    return convert(proto, text_steps(lowercase=lowercase, strip_accents=strip_accents), source)
  if path.name != "sentencepiece.bpe.model" or "Camembert" in settings.get("tokenizer_class", ""):
    raise Error(
      f"{path} has no class token, so the ids that its model gives to special tokens are unknown. "
      "Give the model's tokenizer.json, or train a vocabulary with `plmx tokenizer`."
    )
  return convert(proto, [], source)
