"""The two promises. Add to what these tests pin, but never change or regenerate it."""

import inspect
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import plmx
from plmx.inference.model import Model
from tests import support

ARGUMENTS = {
  plmx.get_config: "experiment",
  plmx.run: "config workdir",
  plmx.load: "model dtype attention",
  Model.tokenize: "self texts",
  Model.decode: "self ids",
  Model.hidden_states: "self input_ids attention_mask token_type_ids",
  Model.fill_mask: "self text top_k",
  Model.embed: "self texts pooling normalize",
  Model.predict: "self records",
  Model.export: "self output format max_length",
}


@pytest.mark.parametrize("function", ARGUMENTS)
def test_a_public_function_keeps_its_arguments_and_needs_no_new_one(function):
  promised, found = ARGUMENTS[function].split(), inspect.signature(function).parameters
  assert list(found)[: len(promised)] == promised
  assert all(p.default is not p.empty for p in list(found.values())[len(promised) :])


RUNS = ["transe", "bert", "nezha", "xlnet", "linkbert", "ernie", "promcse", "simcse"]
RUNS += ["classify", "regress", "tag"]
EXPORTS = ["hf", "hf_embedder", "hf_xlnet", "orbax"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
  """What the first release computed from its files, which are now in the current folder."""
  with tarfile.open(support.ROOT / "tests/stored/version_1.tar.xz") as archive:
    archive.extractall(tmp_path, filter="data")
  monkeypatch.chdir(tmp_path)
  return json.loads((tmp_path / "expected.json").read_text())


def config_of(run):
  return support.changed(plmx.get_config(run["experiment"]), **run["settings"])


def assert_same(got, want):
  """What is new in `got` is let pass."""
  if isinstance(want, dict):
    for key in want:
      assert_same(got[key], want[key])
  elif isinstance(want, list):
    for pair in zip(got, want, strict=True):
      assert_same(*pair)
  else:
    assert got == (pytest.approx(want, rel=1e-5, abs=1e-5) if isinstance(want, float) else want)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_goes_on_by_the_same_command_as_it_would_have(stored, name):
  run, folder = stored["runs"][name], Path("stopped", name)
  plmx.run(support.changed(config_of(run), stop_at_step=3), folder)
  assert plmx.run(config_of(run), folder)["step"] == 4
  # XLNet's attention biases no longer decay, by 1e-4 a step. That first shows in the fourth.
  steps = 3 if name == "xlnet" else 4
  got, want = (support.history(Path(x, name), "loss")[:steps] for x in ("stopped", "finished"))
  assert_same(got, want)


def test_finished_runs_are_found_finished_and_compared(stored, capsys):
  for name, run in stored["runs"].items():
    assert plmx.run(config_of(run), f"finished/{name}") == run["result"]
  status, (report,), _ = support.command(capsys, "report", "finished")
  assert status == 0 and len(report["groups"]) == len(RUNS)


@pytest.mark.parametrize(
  "folder", [*(f"finished/{name}" for name in RUNS[1:]), *(f"exports/{name}" for name in EXPORTS)]
)
def test_a_model_computes_what_it_did(stored, folder):
  model, want = plmx.load(folder), stored["models"][folder]
  assert_same(model.embed([stored["text"]])[0].tolist(), want["vector"])
  if "record" in want:
    assert_same(model.predict([want["record"]])[0], want["prediction"])


def test_the_onnx_export_runs(stored):
  runtime, model = support.need("onnxruntime"), plmx.load("finished/classify")
  session = runtime.InferenceSession("exports/onnx/model.onnx")
  ids = np.array([[2, 17, 6, 9, 12, 19, 18, 16, 3]])
  assert model.decode(ids[0, 1:-1]) == stored["text"]
  given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
  (logits,) = session.run(["logits"], {x.name: given[x.name] for x in session.get_inputs()})
  want = stored["models"]["finished/classify"]["prediction"]["scores"]
  assert_same(scipy.special.softmax(logits[0]).tolist(), list(want.values()))


def test_vectors_and_anchors_open_whole(stored, capsys):
  for source in ("exports/vectors", "finished/transe", "exports/orbax"):
    output = source.replace("/", "_")
    assert support.command(capsys, "export", source, "--format=vectors", "--output", output)[0] == 0
    np.testing.assert_array_equal(
      *(np.load(f"{x}/vectors.npy") for x in (output, "exports/vectors"))
    )
  flags = "--anchors=anchors", "--output=again.jsonl"
  assert support.command(capsys, "link", "labels.jsonl", *flags)[0] == 0
  assert (
    "Q3" in (linked := Path("linked.jsonl").read_text())
    and Path("again.jsonl").read_text() == linked
  )
