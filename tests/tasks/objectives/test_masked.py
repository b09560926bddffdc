import numpy as np
import pytest

import plmx
from plmx.data_pipelines.cache import open_corpus
from plmx.kernels.attention import reference_attention
from plmx.train import hardware, memory
from plmx.train.trainer import Trainer, make_task
from tests import support


def losses(corpus, taken=6, **changes):
  """With dropout, and weights and a rate at which a wrong gradient shows within a step or two."""
  settings = {"steps": 6, "batch_size": 16, "optimizer__learning_rate": 0.02}
  settings |= {"optimizer__warmup_fraction": None, "optimizer__warmup_steps": 0}
  settings |= {"model__init_std": 0.2, **changes}
  trainer = Trainer(*make_task(support.small_config(corpus, **settings)))
  _, history = support.take_steps(trainer, *trainer.init(), range(taken))
  return [metrics["loss"] for metrics in history]


FUSED = {"model__attention": "fused", "model__row_kernels": "fused"}


@pytest.fixture(scope="module")
def on_one_device(toy_corpus):
  return losses(toy_corpus)


@pytest.mark.parametrize(
  "changes",
  [
    {"mesh__data": 4},
    {"microbatch_size": 4},
    {"mesh__fsdp": 2, "mesh__tensor": 2, "microbatch_size": 4, "model__remat": "layers"},
    {"mesh__data": 2, "microbatch_size": 2, **FUSED},
    {"mesh__data": 2, "mesh__fsdp": 2, "microbatch_size": 1, **FUSED},
    {"model__attention": lambda *operands: reference_attention(*operands)},
  ],
  ids=[
    "four devices",
    "accumulated",
    "fsdp and tensor",
    "fused",
    "fused with fsdp",
    "own attention",
  ],
)
def test_how_a_step_is_computed_does_not_change_the_losses(toy_corpus, on_one_device, changes):
  taken = len(on_one_device)
  if "model__row_kernels" in changes:
    support.need("triton")
    taken = 3  # In the interpreter, each takes seconds.
  got = losses(toy_corpus, taken, **changes)
  np.testing.assert_allclose(got, on_one_device[:taken], rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_training_stays_near_float32(toy_corpus, on_one_device, dtype):
  got = losses(toy_corpus, model__dtype=dtype)
  assert got != on_one_device
  np.testing.assert_allclose(got, on_one_device, rtol=0, atol=0.05)


def first_word(candidates, random):
  return candidates.allowed & (np.cumsum(candidates.allowed, axis=1) == 1)


def test_a_masking_scheme_may_be_named_as_module_and_name(toy_corpus):
  config = support.small_config(toy_corpus, data__masking=f"{__name__}:first_word")
  batch = make_task(config)[0].batch(0, np.arange(8))
  assert batch["target_positions"][batch["is_target"]].tolist() == [1] * 8


def test_spare_rows_of_the_word_table_are_never_predicted(toy_corpus):
  changes = {"model__vocab_size": 4096, "model__init_std": 0.02, "data__pairs": "none"}
  (first,) = losses(toy_corpus, taken=1, **changes)
  assert first == pytest.approx(np.log(support.TOY_WORDS + 6), abs=0.05)


def test_a_small_device_gets_a_smaller_micro_batch_or_an_error(toy_corpus, monkeypatch):
  config = support.small_config(toy_corpus, batch_size=256, microbatch_size=0)
  monkeypatch.setattr(hardware, "memory_limit", lambda _: 8 * 2**20)
  assert 1 < memory.fit(Trainer(*make_task(config))).execution.microbatch_size < 256
  monkeypatch.setattr(hardware, "memory_limit", lambda _: 1000)
  with pytest.raises(plmx.Error, match="Raise mesh.fsdp"):
    memory.fit(Trainer(*make_task(support.changed(config, model__remat="layers"))))


def test_real_text_is_learned_past_its_word_frequencies(tmp_path):
  settings = {"steps": 800, "eval_every": 0, "batch_size": 64, "optimizer.learning_rate": 0.01}
  settings |= {"data.seq_len": 16, "data.pairs": "none"}
  settings |= {"model.dropout": 0, "model.attention_dropout": 0}
  settings |= {"model.num_layers": 1, "model.hidden_size": 32, "model.mlp_size": 64}
  settings |= {"model.init_std": 0.1}  # From smaller weights, attention starts to learn by luck.
  result = support.train_at_full_speed("nezha_tiny", tmp_path, settings)
  tokens = open_corpus(None).tokens
  shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
  assert result["eval/mlm_loss"] < -(shares * np.log(shares)).sum() - 0.5
