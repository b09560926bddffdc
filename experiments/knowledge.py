"""ERNIE's tasks (arXiv 1905.07129): knowledge.py:open_entity, :figer, :fewrel or :tacred.

python -m plmx.main --config experiments/knowledge.py:open_entity \
  --config.init_from=runs/ernie_base --config.data.path=OpenEntity

With a BERT as init_from, each is the paper's baseline. The authors' files are at
github.com/thunlp/ERNIE; TACRED needs a licence from the LDC.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

# The kind, the length, the schedule, and the TAGME score that a link must beat.
_TASKS = {
  "open_entity": ("entity_typing", 128, Schedule(2e-5, 16, 10), 0.3),
  "figer": ("entity_typing", 256, Schedule(2e-5, 2048, 3, 0.2), 0.3),
  "fewrel": ("relation", 256, Schedule(2e-5, 32, 10), 0.0),
  "tacred": ("relation", 256, Schedule(2e-5, 32, 4), 0.4),
}


def get_config(variant: str = "open_entity") -> defaults.Config:
  kind, length, schedule, threshold = recipes.pick(variant, _TASKS)
  config = recipes.finetuning(kind, length, schedule)
  config.data.entity_threshold = threshold
  config.task.always_top = variant == "figer"
  return config
