"""TransE (Bordes et al. 2013): entity vectors from a folder of train, valid and test triples.

python -m plmx.main --config experiments/transe.py --config.data.path=codex-s

The default has the softmax loss and the inverse relations of CoDEx's best TransE; its values are
our choice. `transe.py:margin` is OpenKE's recipe for FB15k-237.
"""

from plmx.config import defaults, recipes


def _softmax() -> defaults.Config:
  config = defaults.graph()
  config.batch_size, config.epochs = 1024, 40.0
  config.model.vector_dropout = 0.1
  config.optimizer.learning_rate = 0.01
  config.optimizer.warmup_fraction = 0.02
  return config


def _margin() -> defaults.Config:
  config = defaults.graph()
  config.model.update(width=200, distance="l1", unit_length=True, inverses=False)
  config.task.update(loss="margin", margin=5.0, negatives=25)
  config.batch_size, config.epochs = 2720, 1000.0  # 100 batches an epoch.
  config.optimizer.update(name="sgd", learning_rate=1.0, schedule="constant", warmup_steps=0)
  return config


def get_config(variant: str = "softmax") -> defaults.Config:
  config = recipes.pick(variant, {"softmax": _softmax, "margin": _margin})()
  config.optimizer.update(weight_decay=0.0, clip_norm=0.0)
  config.eval_every, config.log_every = 1000, 250
  return config
