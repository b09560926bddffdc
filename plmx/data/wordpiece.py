"""BERT's tokenizer for a list of word pieces."""

from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from plmx.data.tokenizer import Tokenizer
from plmx.errors import Error

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def wordpiece_tokenizer(
  pieces: Sequence[str], *, lowercase: bool, strip_accents: bool, source: str
) -> Tokenizer:
  vocabulary = {piece: index for index, piece in enumerate(pieces)}
  if missing := [token for token in SPECIAL_TOKENS if token not in vocabulary]:
    raise Error(
      f"The vocabulary {source} lacks {', '.join(missing)}. A WordPiece vocabulary has one piece a "
      f"line, {', '.join(SPECIAL_TOKENS)} among them."
    )
  backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
  backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
  backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
  backend.post_processor = processors.BertProcessing(
    ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
  )
  backend.decoder = decoders.WordPiece()
  backend.add_special_tokens(list(SPECIAL_TOKENS))
  return Tokenizer(backend, source)
