"""`plmx export --int8`, whose printed scores must be those of the graph that it wrote."""

import numpy as np
import pytest
import scipy.stats

import plmx
from plmx.interop.export import export
from plmx.models.pooling import Pooling
from tests import support
from tests.interop import toys

RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice([*"abcdefghijklmn"], 6)) for _ in range(32)]


def graph_outputs(folder, model, texts):
  """All in one batch, whose rows have no padding."""
  ids = np.array(model.tokenize(texts))
  session = support.need("onnxruntime").InferenceSession(folder / "model.onnx")
  inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
  return dict(zip([x.name for x in session.get_outputs()], session.run(None, inputs), strict=True))


def exported(saved, tmp_path, capsys, records):
  support.need("onnxruntime")
  export(saved, "orbax", tmp_path / "model")
  flags = ["--format=onnx", "--int8", "--data", support.write_jsonl(tmp_path / "d.jsonl", records)]
  status, results, log = support.command(
    capsys, "export", tmp_path / "model", *flags, "--output", tmp_path / "int8"
  )
  assert status == 0, log
  return plmx.load(tmp_path / "model"), results[0]


@pytest.mark.parametrize("encoder, most_bytes", [("bert", 1e9), ("nezha", 0)])
def test_a_heads_scores_change_a_little_and_its_matrices_have_8_bits(
  encoder, most_bytes, tmp_path, capsys, monkeypatch
):
  monkeypatch.setattr("plmx.interop.onnx.writer._MOST_BYTES_INSIDE", most_bytes)
  head = toys.Head("sequence", ("score",), "regress", {"scale": (3.0, 2.0), "num_texts": 1})
  gold = RNG.normal(3, 2, len(TEXTS))
  records = [{"text": text, "score": x} for text, x in zip(TEXTS, gold.tolist(), strict=True)]
  saved = toys.model(head, encoder=encoder, max_positions=64)
  model, result = exported(saved, tmp_path, capsys, records)
  said = [each["score"] for each in model.predict([{"text": text} for text in TEXTS])]
  got = graph_outputs(tmp_path / "int8", model, TEXTS)["logits"][:, 0]
  error = result["scores"]["mse"]
  assert error["float32"] == pytest.approx(np.mean((gold - said) ** 2))
  assert error["int8"] == pytest.approx(np.mean((gold - got) ** 2), rel=0.02)
  assert error["change"] == error["int8"] - error["float32"] != 0
  assert 1e-4 < np.abs(got - said).max() < 0.2 and 1e-4 < result["int8_relative_error"] < 0.2
  weights = support.need("onnx").load(tmp_path / "int8/model.onnx").graph.initializer
  matrices = [x for x in weights if x.name.startswith("encoder/") and list(x.dims) == [32, 32]]
  assert len(matrices) == 7 and all(x.name.endswith("quantized") for x in matrices)


def test_an_embedder_is_scored_by_its_graphs_vectors(tmp_path, capsys):
  gold = RNG.random(16).tolist()
  records = [
    {"sentence1": a, "sentence2": b, "score": x}
    for a, b, x in zip(TEXTS[:16], TEXTS[16:], gold, strict=True)
  ]
  model, result = exported(
    toys.model(toys.HEADS["none"], Pooling("mean", True)), tmp_path, capsys, records
  )
  for name, vectors in {
    "float32": model.embed(TEXTS),
    "int8": graph_outputs(tmp_path / "int8", model, TEXTS)["embedding"],
  }.items():
    want = scipy.stats.spearmanr((vectors[:16] * vectors[16:]).sum(1), gold).statistic
    assert result["scores"]["spearman"][name] == pytest.approx(want, abs=0.02)
  assert 0 < abs(result["scores"]["uniformity"]["change"]) < 0.05


@pytest.mark.parametrize(
  "flags, words",
  [
    (["--format=hf", "--int8"], "only for --format onnx"),
    (["--format=onnx", "--data=x.csv"], "Add --int8"),
    (["--format=onnx", "--int8", "--data=absent.csv"], "absent.csv"),
  ],
)
def test_a_mistake_writes_nothing(flags, words, tmp_path, capsys):
  export(toys.model(toys.HEADS["sequence"]), "orbax", tmp_path / "model")
  status, _, log = support.command(
    capsys, "export", tmp_path / "model", *flags, "--output", tmp_path / "out"
  )
  assert status == 2 and words in log and not (tmp_path / "out").exists()
