"""GLUE as in BERT (arXiv 1810.04805): glue.py:TASK. mnli_xlnet and stsb_xlnet are XLNet-large's.

python -m plmx.main --config experiments/glue.py:mrpc \
  --config.init_from=google-bert/bert-base-uncased --config.data.path=glue_data/MRPC

The data is at gluebenchmark.com/tasks, or in TFDS as tfds://glue/mrpc. MNLI has two dev files, so
name one as data.eval_path.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

_METRICS = {"cola": "matthews", "mrpc": "f1", "qqp": "f1", "stsb": "spearman"}
_TASKS = ("cola", "sst2", "mrpc", "qqp", "stsb", "mnli", "qnli", "rte", "wnli")
# The rate is our choice: the paper takes the best of 2e-5 to 5e-5 on dev, which is one sweep.
_SCHEDULES = dict.fromkeys(_TASKS, Schedule(3e-5, 32, 3))
_SCHEDULES |= {"mnli_xlnet": Schedule(2e-5, 128, 3), "stsb_xlnet": Schedule(5e-5, 32, 3)}
_STEPS = {"mnli_xlnet": 10_000, "stsb_xlnet": 1200}


def get_config(variant: str = "mrpc") -> defaults.Config:
  task = variant.removesuffix("_xlnet")
  kind = "regress" if task == "stsb" else "classify"
  config = recipes.finetuning(kind, 128, recipes.pick(variant, _SCHEDULES))
  config.steps = _STEPS.get(variant)
  config.task.metric = _METRICS.get(task, "accuracy")
  config.task.benchmark = f"glue/{task}"
  return config
