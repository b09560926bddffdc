"""The recipe that needs the fewest tokens, of those tried at 2 layers of width 128.

python -m plmx.main --config experiments/fast_tiny.py

docs/results.md has its loss, and each setting's share of the gain.
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="modernbert", size="tiny")
  config.model.update(num_heads=4, mlp_size=384, biases=True, window=4, max_positions=8192)
  config.model.update(init_std=0.06, dropout=0.0, attention_dropout=0.0)
  config.data.update(pairs="none", mask_rate=0.3)
  config.optimizer.update(name="muon", muon_momentum=0.85, learning_rate=5e-3, epsilon=1e-8)
  config.optimizer.update(schedule="wsd", warmup_steps=30, decay_fraction=0.4, weight_decay=0.1)
  config.batch_size = 8
  config.steps = 800
  config.eval_every = config.checkpoint_every = 400
  return config
