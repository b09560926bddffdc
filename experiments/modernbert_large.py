"""ModernBERT-large (arXiv 2412.13663). Result: not measured.

python -m plmx.main --config experiments/modernbert_large.py --config.data.path=CORPUS

The variants `long` and `decay` are the second and third phases. Give each the one before as
init_from. Our choice: the batch grows by doubling, from an eighth of its size.
The authors lowered the rate to 5e-5 after 900B tokens. Our choice: the later phases keep that
rate, and the batch sizes and the weight decay are the base model's.
"""

from plmx.config import defaults, recipes


def get_config(variant: str = "pretrain") -> defaults.Config:
  config = recipes.modernbert_phase(
    "large", variant, first_rate=5e-4, later_rate=5e-5, warmup_tokens=2e9
  )
  config.model.update(num_layers=28, mlp_size=2624)
  return config
