"""CoNLL-2003's entities. All values are our choice, and sentences have no document around them.

python -m plmx.main --config experiments/conll.py --config.init_from=google-bert/bert-base-cased \
  --config.data.path=FOLDER

The folder holds eng.train, eng.testa and eng.testb, from clips.uantwerpen.be/conll2003/ner. The
text is licensed by Reuters.
"""

from plmx.config import defaults, recipes


def get_config() -> defaults.Config:
  return recipes.finetuning("tag", 256, recipes.Schedule(5e-5, 32, 3))
