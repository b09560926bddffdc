"""The orbax and ONNX exports, and the check that every export passes."""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import plmx
from plmx.inference.batching import Row
from plmx.inference.model import Model
from plmx.interop import signature
from plmx.interop.export import export
from plmx.interop.signature import ModelInputs
from plmx.kernels.attention import reference_attention
from plmx.models.config import ENCODERS
from plmx.models.heads import Head
from plmx.models.pooling import Pooling
from tests import support
from tests.interop import toys

LONGEST = 40
WITHOUT_PLMX = "import sys; sys.modules.update(dict.fromkeys({})); "


def run_onnx(folder, inputs):
  session = support.need("onnxruntime").InferenceSession(folder / "model.onnx")
  return dict(zip([x.name for x in session.get_outputs()], session.run(None, inputs), strict=True))


def doubled_keys(query, key, *rest):
  return reference_attention(query, 2 * key, *rest)


def sorted_keys(query, key, *rest):
  return reference_attention(query, jnp.sort(key), *rest)


ROBERTA = {"tokenizer": toys.roberta_like("bpe"), "position_offset": 2, "num_token_types": 1}


@pytest.mark.parametrize(
  "head, settings",
  [
    *(("tagging", {"encoder": encoder, "relative_clip": 4}) for encoder in ENCODERS),
    ("sequence", {"encoder": "nezha", "relative_clip": 0, "activation": "gelu_tanh"}),
    ("masked_lm", ROBERTA),
  ],
)
def test_onnx_takes_any_batch_and_any_length_up_to_its_maximum(head, settings, tmp_path, capfd):
  support.need("onnxruntime")
  longest_positions = LONGEST + settings.get("position_offset", 0)
  model = toys.model(toys.HEADS[head], max_positions=longest_positions, **settings)
  export(model, "onnx", tmp_path, LONGEST)
  support.need("onnx").checker.check_model(tmp_path / "model.onnx")
  shape = {"pad_id": model.tokenizer.special("pad"), "num_types": model.config.num_token_types}
  lengths = np.array([LONGEST, 33, 32, 9, 1])
  inputs = toys.inputs(lengths, **shape)
  want = signature.compiled(model)(ModelInputs(**inputs))
  for first, length in enumerate(lengths):  # Fewer rows, and shorter ones, each time.
    got = run_onnx(tmp_path, {name: x[first:, :length] for name, x in inputs.items()})
    assert list(got)[0] == "logits" and got.keys() == want.keys()
    for name, array in got.items():
      expected = want[name][first:, :length] if array.ndim == 3 else want[name][first:]
      np.testing.assert_allclose(array, expected, atol=1e-5, strict=True)
  longer = toys.inputs([LONGEST + 1], **shape)
  if model.config.encoder == "learned_relative":  # Nothing in its graph has a length.
    want = signature.compiled(model)(ModelInputs(**longer))["logits"]
    np.testing.assert_allclose(run_onnx(tmp_path, longer)["logits"], want, atol=1e-5)
  else:
    with pytest.raises(Exception, match="ONNXRuntimeError"):
      run_onnx(tmp_path, longer)


@pytest.mark.parametrize("head", ["none", "pretraining", "sequence", "tagging", "span"])
def test_the_onnx_script_needs_no_plmx_and_agrees_with_it(head, tmp_path, monkeypatch):
  support.need("onnxruntime")
  monkeypatch.setattr("plmx.interop.onnx.writer._MOST_BYTES_INSIDE", 0 if head == "span" else 1e9)
  model = Model(toys.model(toys.HEADS[head], Pooling("cls", True) if head == "none" else None))
  model.export(tmp_path, "onnx")
  assert (tmp_path / "model.data").exists() == (head == "span")
  start = WITHOUT_PLMX.format(["plmx", "jax"]) + "import runpy; del sys.argv[0]; "
  texts = ["a [MASK] c", "a b\tc d e f g h"]
  done = support.python(
    "-c", f"{start}runpy.run_path(sys.argv[0], None, '__main__')", tmp_path / "run.py", *texts
  )
  assert done.returncode == 0, done.stderr
  single, pair = map(json.loads, done.stdout.splitlines())
  encoded = model.tokenizer.backend.encode(*texts[1].split("\t"))
  (want,) = model.run([Row(encoded.ids, encoded.type_ids)])
  if head == "none":
    np.testing.assert_allclose(single["embedding"], model.embed(texts[:1])[0], atol=1e-5)
  elif head == "pretraining":
    assert single["masks"] == [model.fill_mask(texts[0])[0]["token"]]
  elif head == "sequence":
    assert pair["logits"] == pytest.approx(
      dict(zip(toys.LABELS, want["logits"], strict=True)), abs=1e-5
    )
  elif head == "tagging":
    (want,) = model.run([Row(model.tokenizer.backend.encode(texts[1]).ids, [0] * 10)])
    tags = [toys.LABELS[n] for n in want["logits"][1:9].argmax(-1)]
    assert pair["tags"] == [list(tagged) for tagged in zip("abcdefgh", tags, strict=True)]
  else:
    scores = want["start_logits"][4:10, None] + want["end_logits"][4:10]
    start, end = divmod(np.argmax(np.where(np.tri(6).T, scores, -np.inf)), 6)
    assert pair["answer"] == " ".join("cdefgh"[start : end + 1])


@pytest.mark.parametrize("units", ["words", "characters", "chinese_words"])
def test_the_onnx_script_finds_the_entities_that_plmx_finds(units, tmp_path):
  support.need("onnxruntime")
  model = Model(toys.model(Head("tagging", toys.LABELS, "tag", {"units": units, "seq_len": 32})))
  model.export(tmp_path, "onnx")
  texts = ["  ab, c  de\u0301 \u200b fgh!", "北京大学 a 서울에서 bad", "m"]
  done = support.python(tmp_path / "run.py", *texts)
  assert done.returncode == 0, done.stderr
  found = [json.loads(line)["entities"] for line in done.stdout.splitlines()]
  wanted = [one["entities"] for one in model.predict(texts)]
  assert sum(map(len, wanted)) > 2
  for got, want in zip(found, wanted, strict=True):
    assert got == [entity | {"score": pytest.approx(entity["score"], abs=1e-5)} for entity in want]


def test_orbax_alone_restores_an_export_and_plmx_gets_the_whole_model_back(tmp_path):
  model = toys.model(toys.HEADS["sequence"], Pooling("first_last_mean", True, 20))
  export(model, "orbax", tmp_path)
  example = (tmp_path / "README.md").read_text().split("```python")[1].split("```")[0]
  check = "print(params['encoder']['layer_0']['attention']['query']['kernel'].tolist())"
  done = support.python("-c", WITHOUT_PLMX.format(["plmx", "flax"]) + example + check, cwd=tmp_path)
  assert done.returncode == 0, done.stderr
  kernel = model.params["encoder"]["layer_0"]["attention"]["query"]["kernel"]
  assert json.loads(done.stdout) == kernel.tolist()
  again = plmx.load(tmp_path).saved
  assert (again.config, again.head, again.pooling) == (model.config, model.head, model.pooling)
  jax.tree.map(np.testing.assert_array_equal, again.params, model.params)
  assert "B-&lt;x&gt;" in (tmp_path / "README.md").read_text()


def test_your_own_attention_is_never_left_out_or_run_unasked(tmp_path):
  support.need("onnxruntime")
  export(toys.model(toys.HEADS["span"]), "orbax", tmp_path / "plain")
  plain, own = plmx.load(tmp_path / "plain"), plmx.load(tmp_path / "plain", attention=doubled_keys)
  with pytest.raises(plmx.Error, match="which transformers would leave out"):
    own.export(tmp_path / "hf", "hf")
  own.export(tmp_path / "own", "orbax")
  with pytest.raises(plmx.Error, match="test_export:doubled_keys, and plmx runs no code"):
    plmx.load(tmp_path / "own")
  own.export(tmp_path / "onnx", "onnx")
  inputs = toys.inputs()
  got = run_onnx(tmp_path / "onnx", inputs)["start_logits"]
  for model, is_same in ((own, True), (plain, False)):
    want = signature.compiled(model.saved)(ModelInputs(**inputs))["start_logits"]
    assert np.allclose(got, want, atol=1e-5) == is_same
  with pytest.raises(plmx.Error, match="because its code uses JAX's sort"):
    plmx.load(tmp_path / "plain", attention=sorted_keys).export(tmp_path / "sorted", "onnx")
  assert sorted(path.name for path in tmp_path.iterdir()) == ["onnx", "own", "plain"]


def test_an_export_that_computes_something_else_is_not_kept(tmp_path, monkeypatch):
  def scrambling(tensors, *rest, save=safetensors.numpy.save_file, **options):
    name = "bert.encoder.layer.0.attention.self.query.weight"
    save(tensors | {name: tensors[name].T.copy()}, *rest, **options)

  monkeypatch.setattr(safetensors.numpy, "save_file", scrambling)
  with pytest.raises(plmx.Error, match="differ from those of toy by .* so it was not kept"):
    export(toys.model(), "hf", tmp_path / "out")
  assert not list(tmp_path.iterdir())


def test_a_wider_pair_head_is_left_out_with_a_warning(tmp_path, capsys):
  export(toys.model(Head("masked_lm", ("a", "b", "c"))), "hf", tmp_path)
  assert "BertForMaskedLM has no place for: pair_head (2)" in capsys.readouterr().err


def test_weights_that_are_not_finite_are_not_exported(tmp_path):
  model = toys.model(toys.HEADS["span"])
  broken = jax.tree.map(lambda x: x * np.nan, model.params)
  with pytest.raises(plmx.Error, match="not finite"):
    export(dataclasses.replace(model, read_params=lambda: broken), "hf", tmp_path)


def test_an_output_folder_that_is_not_empty_is_left_alone(tmp_path, capsys):
  (tmp_path / "notes.txt").write_text("mine")
  status, _, log = support.command(capsys, "export", "x", "--format", "hf", "--output", tmp_path)
  assert status == 2 and "not an empty folder" in log
  with pytest.raises(plmx.Error, match="not an empty folder"):
    export(toys.model(), "orbax", tmp_path)
  assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_onnx_without_its_packages_names_the_extra(tmp_path, monkeypatch):
  monkeypatch.setitem(sys.modules, "onnx", None)
  monkeypatch.delitem(sys.modules, "plmx.interop.onnx", raising=False)
  with pytest.raises(plmx.Error, match=r"plmx\[onnx\]"):
    export(toys.model(), "onnx", tmp_path)
