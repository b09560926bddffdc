"""ELECTRA (arXiv 2003.10555) with 2 layers of width 128, for a laptop. The sizes are our choice.

python -m plmx.main --config experiments/electra_tiny.py
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="tiny")
  config.task.objective = "replaced"
  config.model.head_layout = "electra"
  config.data.pairs = "none"
  config.optimizer.learning_rate = 2e-3
  config.steps = 200
  config.eval_every = config.checkpoint_every = 100
  return config
