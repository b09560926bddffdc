"""`fast_tiny`, sized to learn the built-in sample in a few minutes. All values are our choice.

python -m plmx.main --config experiments/demo.py
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="modernbert", size="tiny")
  config.model.update(num_heads=4, mlp_size=256, biases=True, window=4, vocab_size=3000)
  config.model.update(init_std=0.06, dropout=0.0, attention_dropout=0.0)
  config.data.update(pairs="none", mask_rate=0.3, seq_len=64)
  config.optimizer.update(name="muon", muon_momentum=0.85, learning_rate=5e-3, epsilon=1e-8)
  config.optimizer.update(schedule="wsd", warmup_steps=30, decay_fraction=0.4, weight_decay=0.1)
  config.batch_size = 16
  config.steps = 2000
  config.eval_every = config.checkpoint_every = 500
  config.log_every = 100
  return config
