"""NEZHA-base with whole-word masking (arXiv 1909.00204). Result: not measured.

python -m plmx.main --config experiments/nezha_base.py --config.data.path=CORPUS
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="nezha", size="base")
  config.data.masking = "whole_word"
  config.data.seq_len = 512  # Our choice: the paper tried both 128 and 512.
  config.steps = 15_000  # Our choice: 10 passes over the paper's 10.5B tokens.
  config.batch_size = 14_400  # Global: the same on any number of devices.
  config.optimizer.name = "lamb_nezha"  # The paper's rate belongs to this form of LAMB.
  config.optimizer.learning_rate = 1.8e-4
  config.optimizer.warmup_steps = 1800
  config.log_every = 10
  return config
