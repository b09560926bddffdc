"""Tsinghua's ERNIE (arXiv 1905.07129), from BERT-base. Result: not measured.

python -m plmx.main --config experiments/ernie_base.py --config.data.path=WIKIPEDIA \
  --config.data.entity_vectors=runs/transe --config.data.entity_titles=wikidata/titles.tsv
"""

from plmx.config import defaults


def get_config() -> defaults.Config:
  config = defaults.pretraining(encoder="bert", size="base")
  config.init_from = "google-bert/bert-base-uncased"
  config.model.entities.layout = "released"
  config.data.seq_len = 256
  config.data.max_predictions = 40
  config.epochs, config.batch_size = 1.0, 512
  config.eval_every = 1000  # Our choice.
  config.optimizer.learning_rate = 5e-5
  return config
