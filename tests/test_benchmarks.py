import json
import os

import pytest

from benchmarks import gpu, training
from tests import support

SMALL = ["--tiny", "--steps=1", "--config.data.seq_len=96"]
SMALL += [f"--config.model.{size}" for size in ("num_layers=1", "hidden_size=32", "mlp_size=32")]
APART = (*gpu.KERNEL_PARTS, "nezha")  # These get the processes that they get on a GPU.

# The benchmark, importing JAX and PyTorch once, unless a side needs another transformers.
IN_ONE_PROCESS = """
import contextlib, io, os, runpy, subprocess, sys, types
import tests  # For its setting of the garbage collector.
from benchmarks import training

def run(command, env, stdout):
  if env != os.environ:
    return subprocess.run(command, env=env, stdout=stdout)
  _, _, *sys.argv = command
  with contextlib.redirect_stdout(io.StringIO()) as printed:
    try:
      runpy.run_module(sys.argv[0], run_name="__main__")
      status = 0
    except SystemExit as end:
      status = end.code
  return subprocess.CompletedProcess(command, status, printed.getvalue())

training.subprocess = types.SimpleNamespace(run=run, PIPE=subprocess.PIPE)
sys.exit(training.main())
"""


def benchmark(*arguments):
  support.need("torch")
  if not os.environ.get("PLMX_TRANSFORMERS4"):
    support.missing("needs transformers 4.41.2: set PLMX_TRANSFORMERS4")
  done = support.python(*arguments, *SMALL, env={"JAX_NUM_CPU_DEVICES": "1"}, cwd=support.ROOT)
  assert done.returncode == 0, done.stdout + done.stderr
  return list(map(json.loads, done.stdout.splitlines()))


def assert_both_sides_ran(result, output):
  ours, peer = result["plmx"], result["peer"]
  assert ours["batch_size"] == peer["batch_size"] and ours["mfu"] and ours["peak_memory_gib"]
  assert result["ratio"] == ours["sequences_per_second"] / peer["sequences_per_second"]
  assert sum(ours["profile"].values()) > 0 and (output / result["case"] / "step.hlo").exists()


def test_the_script_for_a_gpu_checks_tunes_and_times_at_tiny_size(tmp_path):
  support.need("triton")
  results = benchmark("-m", "benchmarks.gpu", f"--output={tmp_path}", "--parts", *APART)
  assert results == list(map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines()))
  assert [r["part"] for r in results if r.get("status") == "passed"] == list(APART)
  assert {r["kernel"] for r in results if r.get("correct")} >= {"fused", "pallas", "rows, gelu"}
  assert len({r["tuning"] for r in results if r["part"] == "tunings" and "tuning" in r}) == 6
  (timed,) = (result for result in results if "ratio" in result)
  assert_both_sides_ran(timed, tmp_path)


def test_every_other_case_runs_beside_its_peer_at_tiny_size(tmp_path):
  cases = [case for case in training.CASES if case not in APART]
  assert set(gpu.PARTS) <= {*APART, *cases}
  results = benchmark("-c", IN_ONE_PROCESS, f"--output={tmp_path}", "--cases", *cases)
  assert [result["case"] for result in results] == cases
  assert [r["case"] for r in results if "attention" in r["peer"]] == ["ernie"]  # Its peer is plmx.
  for result in results:
    assert_both_sides_ran(result, tmp_path)


@pytest.mark.parametrize(
  "ending, status",
  [
    ("exit(1)", "failed"),
    ("print('{\"correct\": false}')", "failed"),
    ("time.sleep(99)", "out of time"),
  ],
)
def test_a_part_that_goes_wrong_keeps_its_results_and_the_next_one_runs(
  tmp_path, monkeypatch, ending, status
):
  for name, code in (("checks", ending), ("tunings", "")):
    (tmp_path / f"{name}.py").write_text(f"import time\nprint('{{\"ran\": 1}}')\n{code}\n")
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(gpu, "_command", lambda part, _: [part])
  monkeypatch.setattr(gpu, "_PART_SECONDS", 5)
  assert gpu.main(["--output=out", "--parts", "checks", "tunings"]) == 1
  saved = list(map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines()))
  assert [result["part"] for result in saved if "ran" in result] == ["checks", "tunings"]
  assert [result["status"] for result in saved if "status" in result] == [status, "passed"]
