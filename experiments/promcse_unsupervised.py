"""Unsupervised PromCSE (arXiv 2203.06875). docs/results.md has a short run of simcse.

python -m plmx.main --config experiments/promcse_unsupervised.py \
  --config.data.path=wiki1m_for_simcse.txt --config.data.eval_path=STSBenchmark/sts-dev.csv

The variants are bert_base, bert_large and simcse, the baseline that trains every weight.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

# The encoder, the prompts' length and the schedule.
_VARIANTS = {
  "bert_base": ("google-bert/bert-base-uncased", 16, Schedule(3e-2, 256, 1, 0)),
  "bert_large": ("google-bert/bert-large-uncased", 10, Schedule(3e-2, 256, 1, 0)),
  "simcse": ("google-bert/bert-base-uncased", 0, Schedule(3e-5, 64, 1, 0)),
}


def get_config(variant: str = "bert_base") -> defaults.Config:
  return recipes.contrastive(*recipes.pick(variant, _VARIANTS))
