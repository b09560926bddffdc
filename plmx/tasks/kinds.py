"""What `task.kind` and `task.objective` can name. Only the chosen one is imported."""

from plmx import plugins
from plmx.config.defaults import Config
from plmx.tasks.base import Task
from plmx.tasks.finetuning.kind import Kind
from plmx.tasks.finetuning.task import FineTuning

OBJECTIVES = {
  "masked": "plmx.tasks.objectives.masked:MaskedLM",
  "permutation": "plmx.tasks.objectives.permutation:PermutationLM",
  "replaced": "plmx.tasks.objectives.replaced:ReplacedTokens",
}
# Each of these also serves `plmx predict` and `plmx evaluate`.
FINE_TUNING = {
  "classify": "plmx.tasks.finetuning.classify:Classify",
  "regress": "plmx.tasks.finetuning.regress:Regress",
  "multilabel": "plmx.tasks.finetuning.classify:Multilabel",
  "tag": "plmx.tasks.finetuning.tag:Tag",
  "span": "plmx.tasks.finetuning.span:Span",
  "choice": "plmx.tasks.finetuning.choice:Choice",
  "rerank": "plmx.tasks.finetuning.rerank:Rerank",
  "entity_typing": "plmx.tasks.finetuning.ernie:EntityTyping",
  "relation": "plmx.tasks.finetuning.ernie:Relation",
}


def _pretraining(config: Config) -> Task:
  return plugins.load("task.objective", config.task.objective, OBJECTIVES)(config)


KINDS = {
  "pretrain": _pretraining,
  "contrastive": "plmx.tasks.contrastive:Contrastive",
  "transe": "plmx.tasks.transe:GraphTask",
  **FINE_TUNING,
}


def build(config: Config) -> Task:
  """The task loads its data, and fills in the settings that follow from that."""
  chosen = plugins.load("task.kind", config.task.kind, KINDS)
  if isinstance(chosen, type) and issubclass(chosen, Kind):
    return FineTuning(chosen, config)
  return chosen(config)
