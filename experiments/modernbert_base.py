"""ModernBERT-base (arXiv 2412.13663). Result: not measured.

python -m plmx.main --config experiments/modernbert_base.py --config.data.path=CORPUS

The variants `long` and `decay` are the second and third phases. Give each the one before as
init_from. Our choice: the batch grows by doubling, from an eighth of its size.
"""

from plmx.config import defaults, recipes


def get_config(variant: str = "pretrain") -> defaults.Config:
  config = recipes.modernbert_phase(
    "base", variant, first_rate=8e-4, later_rate=3e-4, warmup_tokens=3e9
  )
  config.model.update(num_layers=22, mlp_size=1152)
  return config
