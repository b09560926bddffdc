"""LinkBERT with 2 layers of width 128, for a laptop. All values are our choice.

python -m plmx.main --config experiments/linkbert_tiny.py

`linkbert_tiny.py:paper` has the settings of the paper's tiny model, which takes a day on two GPUs.
"""

from plmx.config import defaults
from plmx.errors import Error


def get_config(variant: str = "") -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="tiny")
  config.data.pairs = "linked"
  config.optimizer.learning_rate = 1e-3
  config.optimizer.beta2 = 0.98
  config.steps = 600
  config.eval_every = config.checkpoint_every = 200
  if variant == "paper":
    config.data.seq_len = 512
    config.steps, config.batch_size = 10_000, 2048
    config.optimizer.learning_rate = 5e-3
    config.optimizer.warmup_steps = 5000  # Half of the run, as published.
  elif variant:
    raise Error(f"linkbert_tiny has no variant {variant!r}. Its only one is paper.")
  return config
