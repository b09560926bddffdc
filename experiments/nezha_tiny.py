"""NEZHA with 2 layers of width 128, which trains on a laptop in minutes. All values are our choice.

python -m plmx.main --config experiments/nezha_tiny.py
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="nezha", size="tiny")
  config.data.masking = "whole_word"
  config.optimizer.learning_rate = 2e-3
  config.steps = 200
  config.eval_every = config.checkpoint_every = 100
  return config
