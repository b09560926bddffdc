"""Public helpers for experiment files that hold a paper's table of settings."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from plmx.config import defaults
from plmx.errors import Error, suggestion

_Entry = TypeVar("_Entry")
# The base model's tokens, row length, and rows in a batch.
_MODERNBERT_PHASES = {
  "pretrain": (1719e9, 1024, 4608),
  "long": (250e9, 8192, 576),
  "decay": (50e9, 8192, 576),
}


def pick(variant: str, table: Mapping[str, _Entry]) -> _Entry:
  if variant not in table:
    raise Error(f"The experiment has no variant {variant!r}. {suggestion(variant, table)}")
  return table[variant]


class Schedule(NamedTuple):
  """One cell of such a table."""

  learning_rate: float
  batch_size: int
  epochs: float
  warmup: float = 0.1  # A share of the steps if below 1, else a number of steps.


def finetuning(kind: str, seq_len: int, schedule: Schedule) -> defaults.Config:
  return _scheduled(defaults.finetuning(kind), seq_len, schedule)


def contrastive(encoder: str | None, prompt_length: int, schedule: Schedule) -> defaults.Config:
  """With what PromCSE's and SimCSE's runs share. A length of 0 is no prompts."""
  config = _scheduled(defaults.contrastive(), 32, schedule)
  config.update(init_from=encoder, eval_every=125)
  config.optimizer.update(epsilon=1e-8, weight_decay=0.0)
  if prompt_length:
    config.model.prompts.update(layout="deep", length=prompt_length)
  return config


def _scheduled(config: defaults.Config, seq_len: int, schedule: Schedule) -> defaults.Config:
  config.data.seq_len = seq_len
  config.optimizer.learning_rate, config.batch_size, config.epochs, warmup = schedule
  if warmup < 1:
    config.optimizer.warmup_fraction = warmup
  else:
    config.optimizer.warmup_steps = int(warmup)
  return config


def linkbert_finetuning(kind: str, seq_len: int, schedule: Schedule) -> defaults.Config:
  """With the AdamW of LinkBERT's scripts, which differs from BERT's."""
  config = finetuning(kind, seq_len, schedule)
  config.optimizer.update(epsilon=1e-8, weight_decay=0.0)
  return config


def modernbert(size: str) -> defaults.Config:
  """What all of ModernBERT's sizes and phases share."""
  config = defaults.pretraining(encoder="modernbert", size=size)
  config.model.update(max_positions=8192, norm_epsilon=1e-5, attention_dropout=0.0)
  config.data.update(pairs="none", mask_rate=0.3, pack=True)
  config.optimizer.update(name="stable_adamw", beta2=0.98)
  return config


def modernbert_phase(
  size: str, phase: str, first_rate: float, later_rate: float, warmup_tokens: float
) -> defaults.Config:
  """`pretrain`, `long` or `decay`. Only the first warms up, and grows its batch."""
  tokens, seq_len, batch_size = pick(phase, _MODERNBERT_PHASES)
  is_first = phase == "pretrain"
  config, rate = modernbert(size), first_rate if is_first else later_rate
  config.model.rotary_base = 10_000.0 if is_first else 160_000.0
  config.data.seq_len, config.batch_size = seq_len, batch_size
  config.steps = round(tokens / (seq_len * batch_size))
  if is_first:
    # An eighth, a quarter and a half of the rows, for equally many steps, read 50B tokens.
    growth_steps = round(50e9 / (seq_len * batch_size * 7 / 24))
    config.data.update(first_batch_size=batch_size // 8, growth_steps=growth_steps)
    config.steps += round(growth_steps * 17 / 24)
  config.optimizer.learning_rate = rate
  config.optimizer.weight_decay = 1e-5 / rate  # plmx multiplies it by the rate; the authors do not.
  config.optimizer.schedule = "sqrt" if phase == "decay" else "constant"
  config.optimizer.warmup_steps = round(warmup_tokens / (seq_len * batch_size)) if is_first else 0
  return config


def use_roberta_adam(config: defaults.Config) -> None:
  """LinkBERT's scripts choose this for a few of the large model's tasks."""
  config.optimizer.update(weight_decay=0.01, beta2=0.98, epsilon=1e-6)
