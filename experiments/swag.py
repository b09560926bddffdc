"""SWAG as in BERT (arXiv 1810.04805). The length is our choice.

python -m plmx.main --config experiments/swag.py --config.init_from=google-bert/bert-base-uncased \
  --config.data.path=train.csv --config.data.eval_path=val.csv

The data is at github.com/rowanz/swagaf.
"""

from plmx.config import defaults, recipes


def get_config() -> defaults.Config:
  return recipes.finetuning("choice", 128, recipes.Schedule(2e-5, 16, 3))
