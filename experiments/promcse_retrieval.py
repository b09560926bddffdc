"""PromCSE for search, from a corpus alone. All values are our choice. Result: not measured.

python -m plmx.main --config experiments/promcse_retrieval.py --config.data.path=CORPUS

A title learns to find its text. With promcse_retrieval.py:links, a document learns to find those
that it links to.
"""

from plmx.config import defaults, recipes
from plmx.config.recipes import Schedule


def get_config(variant: str = "titles") -> defaults.Config:
  config = recipes.contrastive("google-bert/bert-base-uncased", 16, Schedule(1e-2, 256, 3, 0))
  config.data.views = recipes.pick(variant, {"titles": "titles", "links": "links"})
  config.data.seq_len = 256
  return config
