"""LinkBERT-large (arXiv 2203.15827). Result: not measured.

python -m plmx.main --config experiments/linkbert_large.py --config.data.path=WIKIPEDIA,BOOKS \\
  --config.init_from=google-bert/bert-large-cased

The paper starts from BERT; that it is the cased model is unconfirmed.
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="large")
  config.data.pairs = "linked"
  config.data.seq_len = 512
  config.steps = 40_000
  config.batch_size = 2048  # Global: the same on any number of devices.
  config.optimizer.learning_rate = 2e-4
  config.optimizer.warmup_steps = 5000
  config.optimizer.beta2 = 0.98
  return config
