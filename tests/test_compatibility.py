"""The two promises. Add to what these tests pin, but never change or regenerate it."""

import inspect
import json
import tarfile

import numpy as np
import pytest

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


def test_a_corpus_a_run_and_an_export_of_version_1_open_and_go_on(tmp_path, monkeypatch):
  """They have no checksums. The run stopped at step 2 of 4."""
  with tarfile.open(support.ROOT / "tests/stored/version_1.tar.gz") as archive:
    archive.extractall(tmp_path, filter="data")
  monkeypatch.chdir(tmp_path)
  expected = json.loads((tmp_path / "expected.json").read_text())
  for name in ("run", "export"):
    np.testing.assert_allclose(plmx.load(name).embed(["a b c"])[0], expected["vector"], atol=1e-5)
  sizes = {"model.hidden_size": 8, "model.mlp_size": 8, "model.init_std": 0.3, "batch_size": 4}
  sizes |= {
    "data.seq_len": 16,
    "data.eval_fraction": plmx.get_config("nezha_tiny").data.eval_fraction,
  }
  result = plmx.run(support.small_config("corpus", **sizes), "run")
  assert result == pytest.approx(expected["result"], abs=1e-5)
