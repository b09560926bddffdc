"""Fine-tunes any embedder, and keeps its pooling. All values are our choice.

python -m plmx.main --config experiments/embedder.py \
  --config.init_from=sentence-transformers/all-MiniLM-L6-v2 --config.data.path=pairs.jsonl

embedder.py:prompts freezes the encoder and trains PromCSE's prompts, so that one encoder can serve
many domains.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

_VARIANTS = {"weights": (0, Schedule(2e-5, 32, 1)), "prompts": (16, Schedule(5e-3, 32, 3))}


def get_config(variant: str = "weights") -> defaults.Config:
  config = recipes.contrastive(None, *recipes.pick(variant, _VARIANTS))
  config.data.seq_len = 256
  config.eval_every = None
  return config
