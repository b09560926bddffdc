"""PromCSE on 2 layers of width 128, for a laptop. All values are our choice.

python -m plmx.main --config experiments/promcse_tiny.py \
  --config.init_from=google/bert_uncased_L-2_H-128_A-2 --config.data.path=triplets.csv

promcse_tiny.py:simcse has no prompts, and trains every weight.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

_VARIANTS = {"prompts": (16, Schedule(5e-3, 64, 2, 0)), "simcse": (0, Schedule(3e-4, 64, 2, 0))}


def get_config(variant: str = "prompts") -> defaults.Config:
  return recipes.contrastive(None, *recipes.pick(variant, _VARIANTS))
