"""The notebooks, in a real kernel, with fewer steps."""

import json

import pytest

from tests import support


@pytest.fixture
def execute(tmp_path, monkeypatch):
  nbformat, nbclient = support.need("nbformat"), support.need("nbclient")
  monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
  monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

  def run(name, steps):
    """The outputs of all its cells."""
    notebook = nbformat.read(support.ROOT / f"notebooks/{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"])
    parameters.source += f"\nSTEPS = {steps}"
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]

  return run


def test_quickstart_ends_with_curves_guesses_and_an_export(execute, tmp_path):
  support.hub_model("google/bert_uncased_L-2_H-128_A-2")
  outputs = execute("quickstart", 3)
  assert any("image/png" in output.get("data", {}) for output in outputs)
  assert "'score'" in json.dumps(outputs)
  losses = support.history(tmp_path / "runs/quickstart", "eval/mlm_loss")
  assert losses[-1] < losses[0] < 7  # New weights would start at ln 30522 = 10.3.
  assert (tmp_path / "exported/model.safetensors").exists()


def test_research_trains_its_own_block_optimizer_and_loss(execute, tmp_path):
  execute("research", 3)
  ours, plain = (support.history(tmp_path / "runs" / name) for name in ("ours", "plain"))
  assert ours[0]["loss"] == pytest.approx(ours[0]["mlm_loss"] + ours[0]["z_loss"])
  assert ours[0]["z_loss"] > 0 and ours[-1]["mlm_loss"] < ours[0]["mlm_loss"]
  assert ours[0]["mlm_loss"] != plain[0]["mlm_loss"]
  record = (tmp_path / "runs/ours/config.json").read_text()
  assert all(name in record for name in ("biased_attention", "SwiGLU", "RMSNorm", ":lion"))
