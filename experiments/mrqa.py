"""MRQA as in LinkBERT (arXiv 2203.15827): mrqa.py:TASK, or TASK_large for a large encoder.

python -m plmx.main --config experiments/mrqa.py:newsqa --config.init_from=MODEL \
  --config.data.path=train/NewsQA.jsonl.gz --config.data.eval_path=dev/NewsQA.jsonl.gz

The data is at github.com/mrqa/MRQA-Shared-Task-2019. Half of the dev passages are the test set, as
in the paper, but the halves are not the authors'. Few-shot: --config.data.train_fraction=0.1.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

_SCHEDULES = {
  "hotpotqa": Schedule(3e-5, 24, 4, 0),
  "naturalquestions": Schedule(3e-5, 24, 4, 0),
  "triviaqa": Schedule(3e-5, 24, 4, 0),
  "newsqa": Schedule(3e-5, 24, 4, 0),
  "searchqa": Schedule(3e-5, 24, 1, 0),
  "squad": Schedule(3e-5, 12, 2, 0),
  "hotpotqa_large": Schedule(2e-5, 16, 4, 0),
  "naturalquestions_large": Schedule(2e-5, 16, 4, 0),
  "triviaqa_large": Schedule(2e-5, 16, 4, 0),
  "newsqa_large": Schedule(2e-5, 16, 2, 0),
  "searchqa_large": Schedule(2e-5, 16, 2, 0),
  "squad_large": Schedule(2e-5, 16, 2, 0),
}


def get_config(variant: str = "squad") -> defaults.Config:
  config = recipes.linkbert_finetuning("span", 384, recipes.pick(variant, _SCHEDULES))
  config.data.window_overlap = 128
  config.data.test_fraction = 0.5
  config.task.max_question_tokens, config.task.max_answer_tokens = 64, 30
  config.task.benchmark = f"mrqa/{variant.removesuffix('_large')}"
  return config
