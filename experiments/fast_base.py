"""The recipe of fast_tiny.py at ModernBERT-base's size. Result: not measured.

python -m plmx.main --config experiments/fast_base.py --config.data.path=CORPUS

Nothing here was tuned at this size. Kept from the tiny recipe: Muon, the schedule, the weight
decay, the mask rate, the biases and no dropout. Only scaled: the rate and the first weights, by the
root of the width. Only guessed: the batch, its growth and the warm-up. The layers, the window and
Muon's momentum are their authors'.
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="modernbert", size="base")
  config.model.update(num_layers=22, mlp_size=1152, biases=True, max_positions=8192)
  config.model.update(init_std=0.025, dropout=0.0, attention_dropout=0.0)
  config.data.update(pairs="none", mask_rate=0.3, seq_len=512, pack=True)
  config.data.update(first_batch_size=128, growth_steps=6000)
  config.optimizer.update(name="muon", learning_rate=2e-3, epsilon=1e-8, weight_decay=0.1)
  config.optimizer.update(schedule="wsd", warmup_steps=1000, decay_fraction=0.4)
  config.batch_size = 1024
  config.steps = 40_000  # About 19B tokens.
  return config
