"""BLURB as in BioLinkBERT (arXiv 2203.15827): blurb.py:TASK, or TASK_large for a large encoder.

python -m plmx.main --config experiments/blurb.py:ncbi --config.init_from=MODEL \
  --config.data.path=NCBI-disease

The data is at microsoft.github.io/BLURB, and as the authors prepared it at
github.com/michiyasunaga/LinkBERT. For PubMedQA's own release, give ori_pqal.json as data.path and
test_ground_truth.json as data.test_path. The first includes the test set, which is left out of
training.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule

# The kind, the length, and the schedules of the base and of the large model.
_TASKS = {
  "bc5chem": ("tag", 512, Schedule(5e-5, 32, 20), Schedule(2e-5, 16, 8, 0.5)),
  "bc5disease": ("tag", 512, Schedule(5e-5, 16, 8), Schedule(3e-5, 32, 20, 0.5)),
  "ncbi": ("tag", 512, Schedule(5e-5, 32, 20), Schedule(2e-5, 16, 10, 0.5)),
  "bc2gm": ("tag", 512, Schedule(6e-5, 32, 50), Schedule(2e-5, 16, 30, 0.5)),
  "jnlpba": ("tag", 512, Schedule(1e-5, 16, 5), Schedule(3e-5, 16, 4, 0.5)),
  "pico": ("tag", 512, Schedule(5e-5, 32, 1, 0), Schedule(2e-5, 16, 1, 0.5)),
  "chemprot": ("classify", 256, Schedule(3e-5, 32, 10, 0), Schedule(2e-5, 16, 4, 0.5)),
  "ddi": ("classify", 256, Schedule(2e-5, 32, 5, 0), Schedule(2e-5, 16, 3, 0.5)),
  "gad": ("classify", 256, Schedule(3e-5, 32, 10, 0), Schedule(2e-5, 16, 5, 0.5)),
  "biosses": ("regress", 512, Schedule(1e-5, 16, 30, 0), Schedule(3e-5, 32, 100, 0.5)),
  "hoc": ("multilabel", 512, Schedule(4e-5, 32, 40, 0), Schedule(3e-5, 32, 20, 0.5)),
  "pubmedqa": ("classify", 512, Schedule(2e-5, 16, 30, 100), Schedule(3e-5, 32, 23, 0.5)),
  "bioasq": ("classify", 512, Schedule(2e-5, 16, 20, 100), Schedule(3e-5, 32, 30, 0.5)),
}
_METRICS = {
  "pico": "word_macro_f1",
  "biosses": "pearson",
  "pubmedqa": "accuracy",
  "bioasq": "accuracy",
}


def get_config(variant: str = "ncbi") -> defaults.Config:
  task = variant.removesuffix("_large")
  kind, length, base, large = recipes.pick(task, _TASKS)
  config = recipes.linkbert_finetuning(kind, length, base if task == variant else large)
  if variant in ("jnlpba_large", "biosses_large"):
    recipes.use_roberta_adam(config)
  config.task.metric = _METRICS.get(task, "f1")
  config.task.benchmark = f"blurb/{task}"
  return config
