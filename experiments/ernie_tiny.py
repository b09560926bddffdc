"""ERNIE with 2 layers of width 128, for a laptop. All values are our choice.

python -m plmx.main --config experiments/ernie_tiny.py

With no data, its entity vectors come from the references between the sample's pages.
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="tiny")
  config.model.entities.layout = "released"
  config.data.seq_len = 64
  config.data.min_entities, config.data.max_entities = 1, 8
  config.data.eval_fraction = 0.05  # Few entities are masked, so scoring them needs more text.
  config.optimizer.learning_rate = 1e-3
  config.steps = 600
  config.eval_every = config.checkpoint_every = 300
  return config
