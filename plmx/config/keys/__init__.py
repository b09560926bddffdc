"""Every config key, with its default, its meaning and its rule."""

from plmx.config.keys import ernie, finetuning, pretraining, promcse, text, trainer
from plmx.config.setting import Setting

# The sections of docs/config.md: each one's title, introduction and keys.
GROUPS = (
  ("Trainer", "The keys of every run.", trainer.SETTINGS),
  ("Encoder", "The keys of a text encoder.", text.ENCODER),
  ("Block", "Unset, each has the value of `model.encoder`. XLNet takes none.", text.BLOCK),
  ("Start", "These start a text encoder from another model's weights.", text.INIT_FROM),
  ("Data", "Data is compared by content, so paths may change.", text.DATA),
  ("Finetuning", "What is unset about a file is worked out, and printed.", finetuning.SETTINGS),
  ("Pretraining", "The keys of every objective.", pretraining.SETTINGS),
  ("Ramps", "These change the first steps of masked pretraining.", pretraining.RAMPS),
  ("LinkBERT", "These apply with `data.pairs=linked`.", pretraining.LINKBERT),
  ("XLNet", "These apply with `task.objective=permutation`.", pretraining.XLNET),
  ("ELECTRA", "These apply with `task.objective=replaced`.", pretraining.ELECTRA),
  ("Teacher", "These apply to masked pretraining and to fine-tuning.", text.TEACHER),
  ("Entities", "A model with ERNIE's stream brings its sizes, vectors and linker.", ernie.ENTITIES),
  ("ERNIE's pretraining", "These apply to a model that has entities.", ernie.PRETRAINING),
  ("Graph", "TransE's `data.path` is a folder of triples, or one file of them.", ernie.TRANSE),
  ("Contrastive", "Files are read with the keys of fine-tuning.", promcse.CONTRASTIVE),
  ("Prompts", "A model that has PromCSE's soft prompts brings them.", promcse.PROMPTS),
)


def all_settings() -> dict[str, Setting]:
  return {key: setting for _, _, group in GROUPS for key, setting in group.items()}
