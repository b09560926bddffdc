"""XLNet with 2 layers of width 128, which trains on a laptop in minutes. All values are our choice.

python -m plmx.main --config experiments/xlnet_tiny.py
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="xlnet", size="tiny")
  config.task.objective = "permutation"
  config.model.num_token_types = 3
  config.model.vocab_size = 8000
  config.data.tokenizer_kind = "unigram"
  config.data.masking = "span"
  config.data.mask_rate = 1 / 6
  config.data.seq_len = 64
  config.data.eval_rows = 1024
  config.optimizer.learning_rate = 3e-3
  config.steps = 1500
  config.eval_every = config.checkpoint_every = 500
  return config
