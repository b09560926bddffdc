"""SQuAD 1.1 or 2.0, which the file decides: squad.py:bert, :xlnet or :distractors (LinkBERT's).

python -m plmx.main --config experiments/squad.py --config.init_from=google-bert/bert-base-uncased \
  --config.data.path=train-v1.1.json --config.data.eval_path=dev-v1.1.json

The data is at rajpurkar.github.io/SQuAD-explorer.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule


def _bert() -> defaults.Config:
  config = recipes.finetuning("span", 384, Schedule(3e-5, 32, 2))  # The batch is our choice.
  config.data.window_step = 128
  config.task.max_question_tokens, config.task.max_answer_tokens = 64, 30
  return config


def _xlnet() -> defaults.Config:
  config = recipes.finetuning("span", 512, Schedule(3e-5, 48, 3, warmup=1000))
  config.steps = 8000
  config.data.window_step = 128
  config.task.max_question_tokens, config.task.max_answer_tokens = 64, 64
  # The paper's value. The authors' code applies it far more weakly than it describes, so tune it.
  config.optimizer.layer_decay = 0.75
  return config


def _distractors() -> defaults.Config:
  config = recipes.linkbert_finetuning("span", 384, Schedule(3e-5, 12, 2, warmup=0))
  config.data.window_overlap = 128
  config.data.distractors = 2
  config.task.max_question_tokens, config.task.max_answer_tokens = 64, 30
  return config


def get_config(variant: str = "bert") -> defaults.Config:
  return recipes.pick(variant, {"bert": _bert, "xlnet": _xlnet, "distractors": _distractors})()
