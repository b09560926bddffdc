"""RACE as for XLNet-large (arXiv 1906.08237).

python -m plmx.main --config experiments/race.py --config.init_from=MODEL \
  --config.data.path=train.jsonl --config.data.eval_path=dev.jsonl

The data is at cs.cmu.edu/~glai1/data/race, with a file for each article. Join those of a split:
cat RACE/train/*/*.txt > train.jsonl
"""

from plmx.config import defaults, recipes


def get_config() -> defaults.Config:
  config = recipes.finetuning("choice", 512, recipes.Schedule(2e-5, 32, 4, warmup=1000))
  config.steps = 12_000
  return config
