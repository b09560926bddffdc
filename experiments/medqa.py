"""MedQA-USMLE as in BioLinkBERT (arXiv 2203.15827): medqa.py:base or :large.

python -m plmx.main --config experiments/medqa.py --config.init_from=MODEL \
  --config.data.path=questions/US/4_options

The data is at github.com/jind11/MedQA. The paper scores MMLU (github.com/hendrycks/test) with this
model as it is: plmx evaluate runs/medqa --data professional_medicine_test.csv
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

_SCHEDULES = {"base": Schedule(2e-5, 32, 2, 100), "large": Schedule(3e-5, 64, 6, 500)}


def get_config(variant: str = "base") -> defaults.Config:
  config = recipes.linkbert_finetuning("choice", 512, recipes.pick(variant, _SCHEDULES))
  if variant == "large":
    recipes.use_roberta_adam(config)
  return config
