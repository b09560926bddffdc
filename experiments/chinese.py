"""NEZHA's Chinese tasks (arXiv 1909.00204, table 3): chinese.py:TASK, or TASK_large.

python -m plmx.main --config experiments/chinese.py:cmrc \
  --config.init_from=google-bert/bert-base-chinese \
  --config.data.path=cmrc2018_train.json --config.data.eval_path=cmrc2018_dev.json

CMRC 2018 is at github.com/ymcui/cmrc2018, XNLI at github.com/facebookresearch/XNLI, and People's
Daily at github.com/zjy-ucas/ChineseNER. LCQMC is given on application by HIT Shenzhen, and
ChnSentiCorp is Tan Songbo's.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

# The kind, the length, the epochs, and the batch of the base and of the large model.
_TASKS = {
  "cmrc": ("span", 384, 2, 16, 72),
  "xnli": ("classify", 128, 3, 64, 32),
  "lcqmc": ("classify", 128, 5, 64, 32),
  "ner": ("tag", 256, 5, 64, 16),
  "chnsenticorp": ("classify", 256, 10, 64, 16),
}


def get_config(variant: str = "cmrc") -> defaults.Config:
  kind, length, epochs, base, large = recipes.pick(variant.removesuffix("_large"), _TASKS)
  batch_size = large if variant.endswith("_large") else base
  config = recipes.finetuning(kind, length, Schedule(3e-5, batch_size, epochs))
  config.optimizer.bias_correction = False  # The authors fine-tune with BERT's Adam.
  config.task.answer_rules = "cmrc"
  config.task.max_answer_tokens = 64  # Our choice: a token is one character.
  return config
