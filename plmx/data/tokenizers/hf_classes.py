"""What transformers makes of a vocabulary and its settings. Any other setting is refused.

A class such as BertTokenizer takes only the vocabulary from a tokenizer.json. It builds the other
steps from its settings, or from their defaults, whatever that file says.
"""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors

from plmx import log
from plmx.data.tokenizers import Conventions, Tokenizer, casing, sentence_pieces, wordpiece
from plmx.data.tokenizers.hf_settings import Settings
from plmx.errors import Error

Values = Mapping[str, Any]
Roles = Mapping[str, str]

# With the type of each. A class ignores the settings of other classes, here as in transformers.
_OBEYED = {
  "add_prefix_space": bool,
  "do_lower_case": bool,
  "keep_accents": bool,
  "model_input_names": list,
  "split_by_punct": bool,
  "split_special_tokens": bool,
  "strip_accents": bool,
  "tokenize_chinese_chars": bool,
  "tokenizer_class": str,
  "trim_offsets": bool,
  "truncation_side": str,
  "unk_id": int,
}
_LENGTHS = {"max_len", "model_max_length"}  # They are read with the model.
# With these, AutoTokenizer gives a text the same ids as without.
_WITHOUT_EFFECT = {
  # Where the files came from.
  *("_commit_hash", "backend", "from_slow", "full_tokenizer_file", "is_local", "local_files_only"),
  *("merges_file", "name_or_path", "processor_class", "special_tokens_map_file", "tokenizer_file"),
  *("use_fast", "verbose", "vocab_file"),
  # How a batch was last padded or cut.
  *("max_length", "pad_to_multiple_of", "pad_token_type_id", "padding", "padding_side", "stride"),
  *("truncation", "truncation_strategy"),
  # For decoding and chats.
  *("chat_template", "clean_up_tokenization_spaces", "errors"),
  # For the tokenizers that were written in Python.
  *("add_bos_token", "add_eos_token", "do_basic_tokenize", "legacy", "never_split"),
  *("remove_space", "sp_model_kwargs"),
}
# These may be present, but only with this value.
_FIXED = {"init_inputs": [], "model_specific_special_tokens": {}, "vocab_type": "spm"}
_MOST_LOST = 0.01  # Released vocabularies have a few pieces that their own steps never give.


def _id(backend: tokenizers.Tokenizer, piece: str) -> int:
  if (found := backend.token_to_id(piece)) is None:
    raise ValueError(f"a class that needs the token {piece}, which the vocabulary lacks")
  return found


def _template(backend: tokenizers.Tokenizer, roles: Roles, single: str, pair: str) -> None:
  """In `single` and `pair`, a role stands for its token."""
  used = {word.partition(":")[0] for word in pair.split()} & roles.keys()
  special = [
    {"id": role, "ids": [_id(backend, roles[role])], "tokens": [roles[role]]}
    for role in sorted(used)
  ]
  backend.post_processor = processors.TemplateProcessing(single, pair, special)


def _loses_its_pieces(backend: tokenizers.Tokenizer, unknown: str) -> bool:
  """Whether BERT's usual steps make the vocabulary's own words unknown, as they do Korean ones."""
  usual = normalizers.BertNormalizer(handle_chinese_chars=False)
  words = [piece for piece in backend.get_vocab(with_added_tokens=False) if piece[:1].isalpha()]
  found = (backend.model.tokenize(usual.normalize_str(word)) for word in words)
  return sum([t.value for t in tokens] == [unknown] for tokens in found) > _MOST_LOST * len(words)


def _bert(backend: tokenizers.Tokenizer, values: Values, roles: Roles) -> None:
  model, pieces = backend.model, backend.get_vocab(with_added_tokens=False)
  model.unk_token, model.continuing_subword_prefix = roles["unk"], "##"
  model.max_input_chars_per_word = 100
  is_unset = "do_lower_case" not in values
  by_pieces = is_unset and roles["unk"] in pieces and _loses_its_pieces(backend, roles["unk"])
  if by_pieces:
    strips = False if casing.has_accents(pieces) else None
    values = {"do_lower_case": not casing.has_capitals(pieces), "strip_accents": strips, **values}
  elif is_unset and casing.has_capitals(pieces):
    log.warn(
      "The vocabulary has capitals, but do_lower_case is unset, so text is lower-cased, as in "
      'transformers. To keep its case, put "do_lower_case": false in tokenizer_config.json.'
    )
  backend.normalizer = normalizers.BertNormalizer(
    handle_chinese_chars=values.get("tokenize_chinese_chars", True),
    strip_accents=values.get("strip_accents"),
    lowercase=values.get("do_lower_case", True),
  )
  if by_pieces:
    casing.announce(backend, "the model's vocabulary, which transformers' default would not find")
  backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
  _template(backend, roles, "cls $A sep", "cls $A sep $B:1 sep:1")


def _mpnet(backend: tokenizers.Tokenizer, values: Values, roles: Roles) -> None:
  _bert(backend, values, roles)
  _template(backend, roles, "cls $A sep", "cls $A sep sep $B sep")


def _roberta(backend: tokenizers.Tokenizer, values: Values, roles: Roles) -> None:
  model, add_space = backend.model, values.get("add_prefix_space", False)
  model.dropout, model.ignore_merges = None, False
  backend.normalizer = None
  backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_space)
  sep, cls = ((roles[role], _id(backend, roles[role])) for role in ("sep", "cls"))
  backend.post_processor = processors.RobertaProcessing(
    sep, cls, values.get("trim_offsets", True), add_space
  )


def _own_rules(backend: tokenizers.Tokenizer) -> list[normalizers.Normalizer]:
  """The normalisation that a SentencePiece model was trained with, if any."""
  stored = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
  own = [
    normalizers.Precompiled(base64.b64decode(rules))
    for step in stored.get("normalizers", [stored])
    if (rules := step.get("precompiled_charsmap"))
  ]
  return [*own[:1]]


def _sentence_piece_steps(
  backend: tokenizers.Tokenizer, steps: list[normalizers.Normalizer], add_space: bool
) -> None:
  backend.normalizer = normalizers.Sequence([*steps, *_own_rules(backend)])
  spaces = pre_tokenizers.Metaspace(prepend_scheme="always" if add_space else "never")
  backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])


def _xlm_roberta(backend: tokenizers.Tokenizer, values: Values, roles: Roles) -> None:
  _sentence_piece_steps(backend, [], values.get("add_prefix_space", True))
  _template(backend, roles, "bos $A eos", "bos $A eos eos $B eos")


def _xlnet(backend: tokenizers.Tokenizer, values: Values, roles: Roles) -> None:
  if values.get("unk_id", 0) != _id(backend, roles.get("unk", "<unk>")):
    raise ValueError("an unk_id that is not its unknown token's")
  if values.get("keep_accents"):
    raise ValueError("keep_accents, which transformers 4 obeys and transformers 5 does not")
  lowercase = values.get("do_lower_case", False)
  _sentence_piece_steps(
    backend, sentence_pieces.text_steps(lowercase=lowercase, strip_accents=True), True
  )
  _template(backend, roles, "$A sep cls:2", "$A sep $B:1 sep:1 cls:2")


def _albert(backend: tokenizers.Tokenizer, values: Values, roles: Roles) -> None:
  steps = sentence_pieces.text_steps(
    lowercase=values.get("do_lower_case", True), strip_accents=not values.get("keep_accents")
  )
  _sentence_piece_steps(backend, steps, values.get("add_prefix_space", True))
  _template(backend, roles, "cls $A sep", "cls $A sep $B:1 sep:1")


def _deberta(backend: tokenizers.Tokenizer, values: Values, roles: Roles) -> None:
  pieces = json.loads(backend.model.__getstate__())["vocab"]
  backend.model = models.Unigram([*map(tuple, pieces)], _id(backend, roles["unk"]), False)
  strip = normalizers.Strip(left=False)
  steps = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
  if rules := _own_rules(backend):
    steps = [*rules, strip, normalizers.Replace(Regex(" {2,}"), " ")]
  lowercase = [normalizers.Lowercase()] * values.get("do_lower_case", False)
  backend.normalizer = normalizers.Sequence([*lowercase, *steps])
  punctuation = [pre_tokenizers.Punctuation()] * values.get("split_by_punct", False)
  scheme = "always" if values.get("add_prefix_space", True) else "first"
  spaces = pre_tokenizers.Metaspace(prepend_scheme=scheme)
  backend.pre_tokenizer = pre_tokenizers.Sequence([*punctuation, spaces])
  if backend.token_to_id(roles["mask"]) is None:  # The released vocabularies lack it.
    backend.add_special_tokens([roles["mask"]])
  _template(backend, roles, "cls $A sep", "cls $A sep $B:1 sep:1")


class _Class(NamedTuple):
  model: str | None = None  # The kind of vocabulary that it takes.
  build: Callable[[tokenizers.Tokenizer, Values, Roles], None] | None = None
  roles: Roles = {}
  gives_types: bool = True


_FAIRSEQ = {"bos": "<s>", "eos": "</s>", "cls": "<s>", "sep": "</s>"}
_BERT = _Class("WordPiece", _bert, wordpiece.ROLES)
_CLASSES = {
  "PreTrainedTokenizer": _Class(),
  "TokenizersBackend": _Class(gives_types=False),
  "BertTokenizer": _BERT,
  "ElectraTokenizer": _BERT,
  "DistilBertTokenizer": _BERT._replace(gives_types=False),
  "MPNetTokenizer": _Class("WordPiece", _mpnet, {**_FAIRSEQ, "unk": "[UNK]"}),
  "RobertaTokenizer": _Class("BPE", _roberta, _FAIRSEQ),
  "XLMRobertaTokenizer": _Class("Unigram", _xlm_roberta, _FAIRSEQ),
  "XLNetTokenizer": _Class("Unigram", _xlnet, {"cls": "<cls>", "sep": "<sep>"}),
  "AlbertTokenizer": _Class("Unigram", _albert, {"cls": "[CLS]", "sep": "[SEP]"}),
  "DebertaV2Tokenizer": _Class("Unigram", _deberta, wordpiece.ROLES),
}
_BY_MODEL_TYPE = {
  "albert": "AlbertTokenizer",
  "bert": "BertTokenizer",
  "deberta-v2": "DebertaV2Tokenizer",
  "distilbert": "DistilBertTokenizer",
  "electra": "BertTokenizer",
  "mpnet": "MPNetTokenizer",
  "nezha": "BertTokenizer",
  "roberta": "RobertaTokenizer",
  "xlm-roberta": "XLMRobertaTokenizer",
  "xlnet": "XLNetTokenizer",
}
_OWN_FILE = (
  'If its tokenizer.json does all that the model needs, set "tokenizer_class" to '
  '"PreTrainedTokenizerFast".'
)


def _class_name(settings: Settings) -> str:
  usual = _BY_MODEL_TYPE.get(str(settings.model_type), "PreTrainedTokenizer")
  return str(settings.values.get("tokenizer_class", usual)).removesuffix("Fast")


def is_known(settings: Settings) -> bool:
  return _class_name(settings) in _CLASSES


def is_generic(settings: Settings) -> bool:
  return _CLASSES[_class_name(settings)].build is None


def check(settings: Settings) -> None:
  if not is_known(settings):
    raise Error(
      f"{settings.place} has the tokenizer_class {_class_name(settings)}, which plmx lacks, so a "
      f"text would get other ids. {_OWN_FILE}"
    )
  for key, value in settings.values.items():
    if key in _OBEYED:
      is_side = key != "truncation_side" or value in ("left", "right")
      if not isinstance(value, _OBEYED[key]) or not is_side:
        raise Error(f"{settings.place} sets {key} to {value!r}, which means nothing. Correct it.")
    elif key not in _WITHOUT_EFFECT | _LENGTHS and _FIXED.get(key) != value:
      raise Error(
        f"{settings.place} sets {key} to {value!r:.60}, which plmx does not know, so a text might "
        "get other ids. If it changes no id, remove it from a copy of the folder."
      )


def _add_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> None:
  """First those that have ids, and then the special tokens that are still missing."""
  present = {token.content for token in backend.get_added_tokens_decoder().values()}
  for number, token in sorted(settings.added.items()):
    if settings.lists_every_token or token.content not in present:
      backend.add_tokens([token])
    if (found := backend.token_to_id(token.content)) != number:
      raise Error(
        f"{settings.place}, or its added_tokens.json, gives {token.content!r} the id {number}, but "
        f"it is token {found} of the vocabulary. Put the model's own tokenizer files there."
      )
  present |= {token.content for token in settings.added.values()}
  missing = [t for t in (*settings.named.values(), *settings.extra) if t.content not in present]
  # BERT's folders may name ends that no row holds, and that the word table has no place for.
  ends = {settings.roles.get("bos"), settings.roles.get("eos")}
  new = {token.content for token in missing if backend.token_to_id(token.content) is None}
  unused = new if new <= ends else set()
  backend.add_tokens([token for token in missing if token.content not in unused])


def _refuse_unlisted(tokenizer: Tokenizer, settings: Settings) -> None:
  """transformers 4 keeps a token that only the tokenizer.json adds, and transformers 5 drops it."""
  listed: list[AddedToken] = [*settings.added.values(), *settings.named.values(), *settings.extra]
  added = tokenizer.backend.get_added_tokens_decoder().values()
  own = {*tokenizer.markers, *(token.content for token in added if not token.special)}
  if unlisted := own - {token.content for token in listed}:
    raise ValueError(f"an added_tokens_decoder that lacks the added token {min(unlisted)!r}")


def _without_types(tokenizer: Tokenizer) -> None:
  """A model that is given no token types takes them all for 0."""
  layouts = [tokenizer.layout(1), tokenizer.layout(2)]
  if not any(slot.type_id for slot in layouts[1].slots):
    return
  ids = {slot.special_id for slot in layouts[1].slots if slot.special_id is not None}
  single, pair = (
    " ".join(f"id{s.special_id}" if s.segment is None else f"${'AB'[s.segment]}" for s in x.slots)
    for x in layouts
  )
  _template(tokenizer.backend, {f"id{i}": tokenizer.pieces([i])[0] for i in ids}, single, pair)


def apply(settings: Settings, stored: Tokenizer) -> Tokenizer:
  """`stored` is what the vocabulary's file alone gives. Its backend is changed."""
  backend, values, name = stored.backend, settings.values, _class_name(settings)
  chosen, model = _CLASSES[name], type(backend.model).__name__
  if chosen.model not in (None, model):
    if "tokenizer_class" in values:
      raise Error(
        f"{settings.place} has the tokenizer_class {name}, which takes a {chosen.model} "
        f"vocabulary, but this one is {model}. {_OWN_FILE}"
      )
    chosen = _Class()
  _add_tokens(backend, settings)
  known = {
    r: piece for r, piece in settings.roles.items() if backend.token_to_id(piece) is not None
  }
  conventions = Conventions(
    roles=known,
    cuts_left=values.get("truncation_side", stored.conventions.cuts_left and "left") == "left",
    split_special_tokens=values.get("split_special_tokens", False),
  )
  if chosen.build:
    try:
      if settings.lists_every_token:
        _refuse_unlisted(Tokenizer(backend, stored.source, conventions), settings)
      chosen.build(backend, values, {**chosen.roles, **settings.roles})
    except ValueError as error:
      raise Error(f"{settings.place} has {error}. {_OWN_FILE}") from None
    # Added tokens are normalised as they are read, so the new steps must see them again.
    if any(token.normalized for token in backend.get_added_tokens_decoder().values()):
      backend = tokenizers.Tokenizer.from_str(backend.to_str())
  tokenizer = Tokenizer(backend, stored.source, conventions)
  inputs = values.get("model_input_names", ["token_type_ids"] if chosen.gives_types else [])
  if "token_type_ids" not in inputs:
    _without_types(tokenizer)
  return tokenizer
