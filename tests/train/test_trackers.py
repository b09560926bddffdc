"""Callbacks, and the trackers with no network."""

import json
import sys

import pytest

import plmx
from tests import support
from tests.train.toy_tasks import Line, toy_config


def in_two_parts(workdir, callbacks=(), **changes):
  config = toy_config(Line, log_every=2, mesh__data=1, **changes)
  plmx.run(support.changed(config, stop_at_step=2), workdir, callbacks)
  plmx.run(config, workdir, callbacks)
  return support.history(workdir)


def test_a_callback_gets_each_logged_step(tmp_path):
  seen = []
  history = in_two_parts(tmp_path, [lambda step, metrics: seen.append({"step": step, **metrics})])
  assert seen == history and len(seen) == 3


def test_mlflow_has_one_run_with_the_settings_and_the_losses(tmp_path, monkeypatch):
  monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
  monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
  client = support.need("mlflow").MlflowClient()
  history = in_two_parts(tmp_path / "run", tracker="mlflow")
  (run,) = client.search_runs(["0"])
  assert run.data.params["steps"] == "4"
  losses = client.get_metric_history(run.info.run_id, "loss")
  assert [(x.step, x.value) for x in losses] == [(x["step"], x["loss"]) for x in history]


def test_weights_and_biases_gets_the_same_under_one_id(tmp_path, monkeypatch):
  for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
    monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
  wandb = support.need("wandb")
  history = in_two_parts(tmp_path / "run", tracker="wandb")
  wandb.teardown()
  run_id = json.loads((tmp_path / "run/trackers.json").read_text())["wandb"]
  stored = b"".join(path.read_bytes() for path in tmp_path.glob(f"wandb/*/run-{run_id}.wandb"))
  assert all(repr(line["loss"]).encode() in stored for line in history)


def test_a_tracker_that_fails_later_stops_nothing(tmp_path, monkeypatch, capsys):
  monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
  monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
  monkeypatch.setattr(support.need("mlflow"), "log_metrics", lambda *_: 1 / 0)
  assert len(in_two_parts(tmp_path / "run", tracker="mlflow")) == 3
  assert "Step 4 did not reach mlflow" in capsys.readouterr().err


def test_a_missing_tracker_is_named_before_the_run_begins(tmp_path, monkeypatch):
  monkeypatch.setitem(sys.modules, "wandb", None)
  with pytest.raises(plmx.Error, match="pip install wandb"):
    in_two_parts(tmp_path / "run", tracker="wandb")
