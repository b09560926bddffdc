"""Supervised PromCSE with the energy-based hinge (arXiv 2203.06875). Result: not measured.

python -m plmx.main --config experiments/promcse_supervised.py \
  --config.data.path=nli_for_simcse.csv --config.data.eval_path=STSBenchmark/sts-dev.csv

The variants are bert_base, bert_large, roberta_base, roberta_large and simcse, the baseline that
trains every weight and has no hinge.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

# The encoder, the prompts' length and the schedule.
_VARIANTS = {
  "bert_base": ("google-bert/bert-base-uncased", 12, Schedule(1e-2, 256, 10, 0)),
  "bert_large": ("google-bert/bert-large-uncased", 12, Schedule(5e-3, 256, 10, 0)),
  "roberta_base": ("FacebookAI/roberta-base", 10, Schedule(1e-2, 512, 10, 0)),
  "roberta_large": ("FacebookAI/roberta-large", 10, Schedule(5e-3, 512, 10, 0)),
  "simcse": ("google-bert/bert-base-uncased", 0, Schedule(5e-5, 512, 3, 0)),
}


def get_config(variant: str = "bert_base") -> defaults.Config:
  config = recipes.contrastive(*recipes.pick(variant, _VARIANTS))
  config.task.hinge_weight = 0.0 if variant == "simcse" else 10.0
  return config
