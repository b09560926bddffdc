"""Raising `steps`."""

import json

import numpy as np
import pytest

import plmx
from tests import support

PARTS = {"model.dropout": 0.0, "model.attention_dropout": 0.0, "data.pairs": "none"}


@pytest.fixture
def config(toy_corpus):
  settings = {"optimizer.schedule": "wsd", "optimizer.warmup_steps": 1, "keep_checkpoints": 1}
  settings |= {"steps": 6, "optimizer.decay_fraction": 0.5, "checkpoint_every": 4}
  return support.small_config(toy_corpus, "bert_tiny", data__eval_rows=8, **PARTS, **settings)


@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_a_wsd_run_goes_on_from_its_decay_and_keeps_its_model(
  config, tmp_path, request, in_a_bucket
):
  run = f"{request.getfixturevalue('bucket')}/longer" if in_a_bucket else tmp_path / "run"
  short, finished = plmx.run(config, run), plmx.load(run).embed(["w1"])
  longer = support.changed(config, steps=10)
  assert plmx.run(longer, run) == plmx.run(longer, tmp_path / "whole") != short
  if not in_a_bucket:
    assert support.without_clocks(run) == support.without_clocks(tmp_path / "whole")
    assert json.loads((run / "finished/result-6.json").read_text()) == short
    np.testing.assert_array_equal(plmx.load(run / "finished/6").embed(["w1"]), finished)
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["10", "5"]


def test_a_constant_run_goes_on_from_its_end_once_its_warm_up_is_kept(config, tmp_path):
  config = support.changed(config, optimizer__schedule="constant", optimizer__warmup_steps=None)
  plmx.run(config, tmp_path / "run")
  with pytest.raises(plmx.Error, match="set optimizer.warmup_steps=1 "):
    plmx.run(support.changed(config, steps=16), tmp_path / "run")
  longer = support.changed(config, steps=16, optimizer__warmup_steps=1)
  assert plmx.run(longer, tmp_path / "run") == plmx.run(longer, tmp_path / "whole")
  with pytest.raises(plmx.Error, match="steps was 16"):
    plmx.run(support.changed(longer, steps=12), tmp_path / "run")


def test_a_run_whose_rate_has_fallen_is_refused_and_left_whole(config, tmp_path):
  config = support.changed(config, optimizer__schedule="linear")
  result = plmx.run(config, tmp_path)
  with pytest.raises(plmx.Error, match="Start a new run from its weights, with init_from"):
    plmx.run(support.changed(config, steps=10), tmp_path)
  assert plmx.run(config, tmp_path) == result
