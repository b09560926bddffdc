"""BioLinkBERT with 2 layers of width 128, for a laptop. All values are our choice.

python -m plmx.main --config experiments/biolinkbert_tiny.py
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="tiny")
  config.data.pairs = "linked"
  config.data.link_cap = True  # Abstracts are short, so length would give the class away.
  config.optimizer.learning_rate = 1e-3
  config.optimizer.beta2 = 0.98
  config.steps = 600
  config.eval_every = config.checkpoint_every = 200
  return config
