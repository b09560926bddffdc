"""XLNet-base (arXiv 1906.08237). Result: not measured.

python -m plmx.main --config experiments/xlnet_base.py --config.data.path=CORPUS

The paper gives its settings for the large model only. Using them here is our choice.
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="xlnet", size="base")
  config.task.objective = "permutation"
  config.model.num_token_types = 3
  config.model.vocab_size = 32_000
  config.data.tokenizer_kind = "unigram"
  config.data.masking = "span"
  config.data.mask_rate = 1 / 6  # K = 6: 85 targets.
  config.data.seq_len = 512  # With it come 256 reused tokens and 384 of memory.
  config.steps = 500_000
  config.batch_size = 8192  # Global: the same on any number of devices.
  config.optimizer.learning_rate = 4e-4
  config.optimizer.warmup_steps = 40_000
  config.eval_every = config.checkpoint_every = 10_000  # Our choice.
  return config
