"""BERT-base (arXiv 1810.04805). Result: not measured.

python -m plmx.main --config experiments/bert_base.py --config.data.path=CORPUS

The paper takes 90% of its steps at length 128, as here, and the rest at 512.
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="base")
  config.steps = 1_000_000
  config.batch_size = 256
  config.optimizer.learning_rate = 1e-4
  config.optimizer.warmup_steps = 10_000
  config.eval_every = config.checkpoint_every = 10_000  # Our choice.
  return config
