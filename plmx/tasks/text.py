"""What every task with a tokenizer and a text encoder shares."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plmx import log
from plmx.checkpoints import saved_model
from plmx.checkpoints.saved_model import SavedModel
from plmx.checkpoints.transfer import transfer
from plmx.config.defaults import Config
from plmx.config.flat import to_plain
from plmx.data.layout import Layout
from plmx.data.packing import PLACES
from plmx.data.task_files import Example
from plmx.data.text_files import read_lines
from plmx.data.tokenizers import Tokenizer
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.data.tokenizers.new_words import add_words
from plmx.errors import Error
from plmx.interop.sources import open_model
from plmx.kernels import mesh
from plmx.models.backends import attention_function, choose_attention, choose_row_kernels
from plmx.models.config import EncoderConfig
from plmx.models.encoder import tensor_axes
from plmx.models.heads import Head
from plmx.models.layers import Entities, Tokens
from plmx.models.pooling import Pooling
from plmx.models.transformer import choose_layer_loop
from plmx.tasks.base import Batch, Parameters, Task, Tree
from plmx.tasks.knowledge import open_knowledge
from plmx.tasks.teacher import Teacher

TOKEN_INPUTS = ("ids", "type_ids", "segment_ids", "position_ids")
_NEW_VOCABULARY = 8000
_USUAL_LENGTH = 128
ENTITY_INPUTS = ("entity_vectors", "entity_positions")


def tokens_of(batch: Batch) -> Tokens:
  entities = Entities(*(batch[n] for n in ENTITY_INPUTS)) if ENTITY_INPUTS[0] in batch else None
  return Tokens(*(batch[name] for name in TOKEN_INPUTS))._replace(
    entities=entities, packed_places=batch.get(PLACES)
  )


def new_tokenizer(config: Config, examples: Sequence[Example]) -> Tokenizer:
  """For a task file and no `init_from`."""
  from plmx.data_pipelines import vocabulary  # A prepared corpus needs none of its packages.

  return vocabulary.train(
    dict.fromkeys(text for example in examples for text in example.inputs),
    kind=config.data.tokenizer_kind,
    vocab_size=config.model.vocab_size or _NEW_VOCABULARY,
  )


class TextTask(Task):
  """`init_model` is the one that `init_from` names. Its sizes are in the config from the outset."""

  tokenizer: Tokenizer
  next_command = (
    "python -m plmx.main --config finetune:classify --config.init_from={run} "
    "--config.data.path=FILE"
  )

  def __init__(self, config: Config) -> None:
    super().__init__(config)
    self.init_model = open_init_model(config)
    self.base_model = self.init_model.base_model if self.init_model else None
    if not config.data.seq_len:
      length = self.usual_length()
      longest = self.encoder_config.max_length if self.init_model else None
      config.data.seq_len = min(length, longest or length)
    self.teacher = Teacher.of(config)
    self.given_tokenizer = given_tokenizer(config, self.init_model)  # None leaves it to the data.
    if self.teacher and not self.given_tokenizer:
      self.given_tokenizer = self.teacher.model.tokenizer
    self.knowledge = open_knowledge(config, self.init_model)

  def usual_length(self) -> int:
    """What `data.seq_len=0` stands for, if that model's positions reach that far."""
    return _USUAL_LENGTH

  @property
  def head(self) -> Head:
    """What the trained model ends in, for `plmx.load` and `plmx export`."""
    return Head("none")

  @property
  def pooling(self) -> Pooling | None:
    """How the trained model embeds a text, if the task decides that."""
    return None

  @property
  def encoder_config(self) -> EncoderConfig:
    return EncoderConfig.from_settings(self.config.model)

  def use_tokenizer(self, tokenizer: Tokenizer, layout: Layout) -> None:
    """Fills in the vocabulary's size, and checks that the encoder can take the rows."""
    self.tokenizer, model = tokenizer, self.config.model
    model.vocab_size = model.vocab_size or tokenizer.vocab_size
    if model.vocab_size < tokenizer.vocab_size:
      raise Error(
        f"The vocabulary of {tokenizer.source} has {tokenizer.vocab_size} tokens, but "
        f"model.vocab_size is {model.vocab_size}. Raise or unset model.vocab_size."
      )
    num_types = 1 + max(slot.type_id for slot in layout.slots)
    if self.encoder_config.reads_types and model.num_token_types < num_types:
      raise Error(
        f"Rows have {num_types} token types, but model.num_token_types is "
        f"{model.num_token_types}. Raise it."
      )
    self.encoder_config.check_length(self.config.data.seq_len)
    if self.teacher:
      self.teacher.check(tokenizer, self.config.data.seq_len, num_types)
    if self.config.data.pack:
      self.encoder_config.check_packing()
    attention_function(self.encoder_config)

  def layer_depth(self, path: tuple[str, ...]) -> int:
    if path[0] != "encoder":
      return 0
    layers, (name, _, number) = self.config.model.num_layers, path[1].rpartition("_")
    return layers - 1 - int(number) if name == "layer" else layers

  def tensor_axis(self, path: tuple[str, ...]) -> int | None:
    if path[:1] != ("encoder",):
      return super().tensor_axis(path)
    return tensor_axes(self.encoder_config).get(path[1:])

  def choose_kernels(self) -> Mapping[str, Any]:
    encoder, config = self.encoder_config, self.config
    attention, tuning, why = choose_attention(encoder, config.data.seq_len, config.deterministic)
    row_kernels, why_rows = choose_row_kernels(encoder)
    if mesh.platform() != "cpu":  # There is nothing to choose between.
      log.info(f"Attention: {to_plain(attention)} ({why}).")
      log.info(f"Row kernels: {row_kernels} ({why_rows}).")
    return {
      "model.attention": attention,
      "model.attention_tuning": tuning.name,
      "model.row_kernels": row_kernels,
      "model.layer_loop": choose_layer_loop(encoder),
    }

  def new_layers(self) -> Sequence[str]:
    """Those that start anew even if `init_from` has them."""
    return ()

  def pretrained(self, shapes: Parameters) -> Parameters:
    found = Parameters({})
    if self.init_model:
      own = shapes._replace(frozen=None) if self.teacher else shapes
      found = Parameters(
        *transfer(self.init_model, own, self.head, self.tokenizer, self.new_layers())
      )
    return found._replace(frozen=self.teacher.frozen()) if self.teacher else found

  def with_teacher(self, params: Tree) -> Parameters:
    """What `init` gives."""
    return Parameters(params, self.teacher.frozen_shapes() if self.teacher else None)

  def name_entities(self, pieces: list[str], entities: Any, positions: Any) -> None:
    """Writes a row's entities after their tokens' `pieces`, for `plmx inspect`."""
    for entity, position in zip(entities, positions, strict=True):
      if entity >= 0 and self.knowledge:
        pieces[position] += f"⟨{self.knowledge.vectors.ids[entity]}⟩"

  def fingerprints(self) -> Mapping[str, str]:
    known = self.knowledge.fingerprints() if self.knowledge else {}
    return {
      "data.tokenizer": self.tokenizer.ids_fingerprint,
      "the tokenizer": self.tokenizer.fingerprint,
      **known,
    }

  def save_assets(self, folder: Path) -> None:
    self.tokenizer.save(folder)
    if self.knowledge:
      self.knowledge.save(folder)
    saved_model.write_description(folder, to_plain(self.config.model), self.head, self.pooling)


def open_init_model(config: Config) -> SavedModel | None:
  """The model that `init_from` names, whose sizes replace those in `config.model`."""
  model = config.model
  if not config.get("init_from"):
    model.encoder = "bert" if model.encoder == "auto" else model.encoder
    return None
  init_model = open_model(config.init_from)
  inherited = init_model.architecture
  if model.encoder not in ("auto", inherited["encoder"]):
    raise Error(
      f"model.encoder is {model.encoder}, but {init_model.source} holds {inherited['encoder']} "
      f"weights, which would load and then score badly. Set model.encoder={inherited['encoder']}, "
      "or start from another model."
    )
  table = (init_model.config.max_length or config.data.seq_len) + init_model.config.prompt_length
  if config.data.seq_len > table:
    inherited["max_positions"] = max(inherited["max_positions"], model.max_positions)
  if model.get("rotary_base"):  # Raising it is how a model learns longer rows.
    del inherited["rotary_base"]
  changes = {name: value for name, value in inherited.items() if model.get(name, value) != value}
  if changes:
    listed = ", ".join(f"model.{name}={value}" for name, value in changes.items())
    log.info(f"{init_model.source} brings {listed}.")
  model.update_from_flattened_dict(changes)
  for name, code in init_model.own_code.items():
    if model[name] in ("auto", None):
      plain = ", or set model.attention=xla to go on with plain attention" * (name == "attention")
      raise Error(
        f"{init_model.source} was trained with {code}, and plmx runs no code that a file names. "
        f"Give it as model.{name}{plain}."
      )
  return init_model


def _check_extends(tokenizer: Tokenizer, init_model: SavedModel) -> None:
  ids = tokenizer.backend.get_vocab()
  for piece, token in sorted(init_model.tokenizer.backend.get_vocab().items(), key=lambda x: x[1]):
    if ids.get(piece) != token:
      raise Error(
        f"data.tokenizer is {tokenizer.source}, which does not fit the weights of "
        f"{init_model.source}: {piece!r} has the id {ids.get(piece)}, and there {token}. Unset "
        "data.tokenizer; to extend the vocabulary, set data.new_words."
      )


def given_tokenizer(config: Config, init_model: SavedModel | None) -> Tokenizer | None:
  """That of `data.tokenizer`, or else of `init_model`, with `data.new_words` added."""
  data, tokenizer = config.data, init_model.tokenizer if init_model else None
  if data.tokenizer is not None:
    tokenizer = load_tokenizer(data.tokenizer)
  if words := data.get("new_words"):
    if tokenizer is None:
      raise Error("data.new_words needs a vocabulary to join. Set init_from or data.tokenizer.")
    tokenizer = add_words(tokenizer, list(read_lines(words, data.encoding)), str(words))
  if init_model and tokenizer:
    _check_extends(tokenizer, init_model)
    config.model.vocab_size = max(config.model.vocab_size, tokenizer.vocab_size)
  return tokenizer
