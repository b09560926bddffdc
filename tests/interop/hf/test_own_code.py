"""Exports that bring their own modelling file, in the current transformers."""

import json
import re

import numpy as np
import pytest

import plmx
from plmx.interop import signature
from plmx.interop.export import export
from plmx.interop.hf import own_code
from plmx.interop.signature import ModelInputs
from plmx.interop.sources import open_model
from tests import support
from tests.interop import toys

NEZHA = {"encoder": "nezha", "relative_clip": 4}
MODERN_BLOCK = {"norm": "pre", "mlp": "gated", "biases": False, "window": 2}
DEBERTA = {"encoder": "deberta", "distance_buckets": 4, "longest_distance": 9}
ROBERTA = {"position_offset": 2, "num_token_types": 1, "tokenizer": toys.roberta_like("bpe")}


def prompts(layout):
  return {"prompts": {"layout": layout, "length": 2}}


def entities(layout):
  return {"entities": {"layout": layout, "width": 8, "num_heads": 2}}


@pytest.mark.parametrize(
  "head, settings",
  [
    *((head, NEZHA) for head in toys.HEADS if head != "pretraining"),
    ("none", ROBERTA | prompts("deep")),
    ("sequence", {"encoder": "nezha", "relative_clip": 0} | MODERN_BLOCK | prompts("shared")),
    ("tagging", {"encoder": "sinusoid", "activation": "gelu_tanh"} | prompts("input")),
    ("masked_lm", {"encoder": "learned_relative", "relative_clip": 3, "embedding_size": 8}),
    ("choice", {"encoder": "mpnet", "head_layout": "electra"}),
    ("sequence", {"encoder": "modernbert", "window": 2} | prompts("deep")),
    ("span", {"encoder": "modernbert", "norm": "post"}),
    ("sequence", DEBERTA | prompts("deep")),
    ("tagging", DEBERTA | {"convolution": 3} | prompts("input")),
    ("sequence", entities("released")),
    ("choice", NEZHA | entities("paper")),
    ("masked_lm", {"encoder": "modernbert"} | entities("released") | prompts("input")),
  ],
)
def test_a_mix_gives_plmxs_outputs_in_transformers_and_comes_back(head, settings, tmp_path):
  torch, transformers = support.need("torch"), support.need("transformers")
  model = toys.model(toys.HEADS[head], num_layers=2, **settings)
  export(model, "hf", tmp_path / "out")
  auto_class = getattr(transformers, own_code.AUTO_CLASSES[head])
  theirs, info = auto_class.from_pretrained(
    tmp_path / "out", trust_remote_code=True, output_loading_info=True
  )
  assert not any(info.values()), info
  pad_id = model.tokenizer.special("pad")
  inputs = toys.inputs(pad_id=pad_id, num_types=model.config.num_token_types)
  if model.config.entities:
    vectors = np.random.default_rng(0).standard_normal((*inputs["input_ids"].shape, 8), np.float32)
    inputs |= {"entity_vectors": vectors, "entity_mask": (vectors[..., 0] > 0).astype(np.int64)}
  want = signature.compiled(model)(ModelInputs(**inputs))
  with torch.no_grad():
    got = theirs(**{k: torch.tensor(v[None] if head == "choice" else v) for k, v in inputs.items()})
  assert (names := got.keys() - {"pooler_output"})
  for name in names:
    found, shown = got[name].reshape(want[name].shape).numpy(), np.asarray(want[name])
    if model.config.convolution:  # In plmx, padding has padding for neighbours.
      found, shown = (x[inputs["attention_mask"] > 0] for x in (found, shown))
    np.testing.assert_allclose(found, shown, atol=1e-5)

  theirs.save_pretrained(tmp_path / "again")
  model.tokenizer.save(tmp_path / "again")
  again = open_model(tmp_path / "again")
  assert (again.config, again.head, again.skipped) == (model.config, model.head, ())
  np.testing.assert_equal({name: again.params[name] for name in model.params}, model.params)


def test_a_nezha_classifier_runs_as_its_card_says_and_in_a_pipeline(tmp_path, monkeypatch):
  transformers = support.need("transformers")
  export(toys.model(toys.HEADS["sequence"], **NEZHA), "hf", tmp_path)
  (want,) = plmx.load(tmp_path).predict(["A text."])
  monkeypatch.chdir(tmp_path)
  names = {}
  exec(re.search("```python(.*?)```", (tmp_path / "README.md").read_text(), re.S)[1], names)
  scores = names["outputs"].logits.softmax(-1)[0].tolist()
  assert scores == pytest.approx(list(want["scores"].values()), abs=1e-5)
  pipeline = transformers.pipeline("text-classification", str(tmp_path), trust_remote_code=True)
  assert pipeline("A text.")[0]["label"] == want["label"]


def test_plmx_runs_nothing_that_the_folder_holds_or_names(tmp_path):
  export(toys.model(toys.HEADS["none"], encoder="sinusoid"), "hf", tmp_path)
  want = plmx.load(tmp_path).embed(["a b"])
  (tmp_path / "modeling_plmx.py").write_text("raise SystemExit")
  config = json.loads((tmp_path / "config.json").read_text())
  config["plmx"]["model"]["attention"] = "modeling_plmx:attend"
  (tmp_path / "config.json").write_text(json.dumps(config))
  np.testing.assert_array_equal(plmx.load(tmp_path).embed(["a b"]), want)
