"""Any encoder on your own files: finetune.py:KIND. All values are our choice.

python -m plmx.main --config experiments/finetune.py:classify \
  --config.init_from=google-bert/bert-base-uncased --config.data.path=reviews.csv

KIND is classify, regress, multilabel, tag, span, choice, rerank, entity_typing or relation.
"""

from plmx.config import defaults


def get_config(kind: str = "classify") -> defaults.Config:
  config = defaults.finetuning(kind)
  config.data.seq_len = (
    0  # 256, or 384 for span and choice, or more if the start's head reads more.
  )
  return config
