"""LinkBERT with 2 layers of width 128, for a laptop. All values are our choice.

python -m plmx.main --config experiments/linkbert_tiny.py

The variants `bert`, `tfidf` and `random` are what the paper compares hyperlinks with. `paper` has
the settings of the paper's tiny model, which takes a day on two GPUs.
"""

from plmx.config import defaults, recipes

_VARIANTS: dict[str, dict] = {
  "links": {},
  "bert": {"data.pairs": "next_sentence"},
  "tfidf": {"data.link_graph": "tfidf"},
  "random": {"data.link_graph": "random"},
  "paper": {
    "data.seq_len": 512,
    "steps": 10_000,
    "batch_size": 2048,
    "optimizer.learning_rate": 5e-3,
    "optimizer.warmup_steps": 5000,  # Half of the run, as published.
  },
}


def get_config(variant: str = "links") -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="tiny")
  config.data.pairs = "linked"
  config.optimizer.learning_rate = 1e-3
  config.optimizer.beta2 = 0.98
  config.steps = 600
  config.eval_every = config.checkpoint_every = 200
  config.update_from_flattened_dict(recipes.pick(variant, _VARIANTS))
  return config
