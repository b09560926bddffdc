"""The configs that experiment files start from. They are locked, so a mistyped key is an error."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from plmx.config import keys
from plmx.config.keys import ernie, promcse, text, trainer
from plmx.config.setting import Setting
from plmx.errors import Error, suggestion

Config = Any  # A ConfigDict, whose keys no type checker can know.
SIZES = {
  "tiny": {"num_layers": 2, "hidden_size": 128, "num_heads": 2, "mlp_size": 512},
  "base": {"num_layers": 12, "hidden_size": 768, "num_heads": 12, "mlp_size": 3072},
  "large": {"num_layers": 24, "hidden_size": 1024, "num_heads": 16, "mlp_size": 4096},
}
_FILE_KEYS = ("data.test_path", "data.buckets", "data.format", "data.header", "data.text_columns")
_GRAPH_KEYS = (
  "data.path",
  "data.eval_path",
  "data.test_path",
  "data.encoding",
  "data.drop_overlap",
)
TEXT = trainer.SETTINGS | text.ENCODER | text.BLOCK | text.INIT_FROM | text.DATA
TEXT |= ernie.ENTITIES | promcse.PROMPTS


def from_settings(settings: Mapping[str, Setting]) -> Config:
  """A locked ConfigDict with each key at its default."""
  config = ConfigDict()
  for key, setting in settings.items():
    *groups, name = key.split(".")
    node: Any = config
    for group in groups:
      if group not in node:
        node[group] = ConfigDict()
      node = node[group]
    node[name] = FieldReference(setting.default, field_type=setting.kind)
  return config.lock()


def training(kind: Any) -> Config:
  """The trainer's keys alone, for a task of your own. Add its keys under `config.unlocked()`."""
  config = from_settings(trainer.SETTINGS)
  config.task.kind = kind
  config.optimizer.learning_rate = trainer.DEFAULT_RATE
  return config


def pretraining(encoder: str, size: str) -> Config:
  """Masked language modelling with next-sentence pairs, on an encoder of one of the `SIZES`."""
  if size not in SIZES:
    raise Error(f"There is no model size {size!r}. {suggestion(size, SIZES)}")
  methods = keys.pretraining.LINKBERT | keys.pretraining.XLNET | ernie.PRETRAINING
  methods |= keys.pretraining.RAMPS | keys.pretraining.ELECTRA | text.TEACHER
  config = from_settings(TEXT | keys.pretraining.SETTINGS | methods)
  config.optimizer.learning_rate = trainer.DEFAULT_RATE
  config.model.encoder = encoder
  config.model.update(SIZES[size])
  return config


def graph() -> Config:
  """TransE."""
  files = {key: keys.all_settings()[key] for key in _GRAPH_KEYS}
  config = from_settings(trainer.SETTINGS | files | ernie.TRANSE)
  config.task.kind = "transe"
  return config


def contrastive() -> Config:
  """Sentence embeddings from the encoder that `init_from` brings, or else from a new tiny BERT."""
  files = {key: keys.finetuning.SETTINGS[key] for key in (*_FILE_KEYS, "data.label_column")}
  config = from_settings(TEXT | files | promcse.CONTRASTIVE)
  config.task.kind = "contrastive"
  config.model.encoder = "auto"
  config.model.update(SIZES["tiny"])
  config.data.buckets = 1  # With more, a batch's negatives are all of like length.
  config.data.use_entities = False  # `embed` takes only text.
  return config


def finetuning(kind: Any) -> Config:
  """Three epochs on the encoder that `init_from` brings. With none, it is a new tiny BERT."""
  config = from_settings(TEXT | keys.finetuning.SETTINGS | text.TEACHER)
  config.task.kind = kind
  config.model.encoder = "auto"
  config.model.update(SIZES["tiny"])
  config.epochs = 3.0
  return config
