import argparse
import json
import os

import numpy as np
import pytest

from benchmarks import training
from plmx.cli import common
from plmx.train.trainer import make_task
from tests import support


@pytest.mark.parametrize("name", ["nezha", "bert", "linkbert", "xlnet", "ernie"])
def test_each_case_that_is_not_timed_here_makes_rows(name, tmp_path):
  case, arguments = training.CASES[name], argparse.Namespace(tiny=True, overrides=[])
  config = common.changed_experiment(case.experiment, training._flags(case, arguments, tmp_path))
  task, _ = make_task(support.changed(config, batch_size=4))
  assert task.config.model.num_layers == 2 and task.batch(0, np.arange(4))["segment_ids"].any()


def test_the_benchmark_runs_both_sides_at_tiny_size():
  support.need("torch")
  if not os.environ.get("PLMX_TRANSFORMERS4"):
    support.missing("needs transformers 4.41.2: set PLMX_TRANSFORMERS4")
  sizes = (f"--config.model.{size}" for size in ("num_layers=1", "hidden_size=32", "mlp_size=32"))
  flags = ("--tiny", "--steps=1", *sizes, "--cases", "promcse", "packed")
  env = {"JAX_NUM_CPU_DEVICES": "1"}
  done = support.python("-m", "benchmarks.training", *flags, env=env, cwd=support.ROOT)
  assert done.returncode == 0, done.stderr
  results = list(map(json.loads, done.stdout.splitlines()))
  assert [result["case"] for result in results] == ["promcse", "packed"]
  for ours, peer, ratio in ((r["plmx"], r["peer"], r["ratio"]) for r in results):
    assert ours["batch_size"] == peer["batch_size"] and ours["mfu"] and ours["peak_memory_gib"]
    assert ratio == ours["sequences_per_second"] / peer["sequences_per_second"]
