"""A mix that no paper has: NEZHA's positions and whole words, linked pairs, and entities.

python -m plmx.main --config experiments/mixed_tiny.py
python -m plmx.main --config promcse_tiny --config.init_from=runs/mixed_tiny   # PromCSE on top.

It has 2 layers of width 128. All values are our choice.
"""

import plmx
from plmx.config import defaults


def get_config() -> defaults.Config:
  config = plmx.get_config("ernie_tiny")
  config.model.encoder = "nezha"
  config.data.masking = "whole_word"
  config.data.pairs = "linked"
  return config
