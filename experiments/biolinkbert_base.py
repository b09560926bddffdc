"""BioLinkBERT-base (arXiv 2203.15827). Result: not measured.

python -m plmx.main --config experiments/biolinkbert_base.py --config.data.path=PUBMED
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="base")
  config.data.pairs = "linked"
  config.data.seq_len = 512  # Our choice, as is beta2: those of the general models.
  config.steps = 62_500
  config.batch_size = 8192  # Global: the same on any number of devices.
  config.optimizer.learning_rate = 6e-4
  config.optimizer.warmup_fraction = 0.1
  config.optimizer.beta2 = 0.98
  return config
