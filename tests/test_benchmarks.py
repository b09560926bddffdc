import json
import os

from tests import support


def test_the_benchmark_runs_both_sides_at_tiny_size():
  support.need("torch")
  if not os.environ.get("PLMX_TRANSFORMERS4"):
    support.missing("needs transformers 4.41.2: set PLMX_TRANSFORMERS4")
  flags = ("--tiny", "--steps=1", "--config.model.num_layers=1", "--cases", "promcse", "packed")
  env = {"JAX_NUM_CPU_DEVICES": "1"}
  done = support.python("-m", "benchmarks.training", *flags, env=env, cwd=support.ROOT)
  assert done.returncode == 0, done.stderr
  results = list(map(json.loads, done.stdout.splitlines()))
  assert [result["case"] for result in results] == ["promcse", "packed"]
  for ours, peer, ratio in ((r["plmx"], r["peer"], r["ratio"]) for r in results):
    assert ours["batch_size"] == peer["batch_size"] and ours["mfu"] and ours["peak_memory_gib"]
    assert ratio == ours["sequences_per_second"] / peer["sequences_per_second"]
