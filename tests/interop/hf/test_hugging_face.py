"""Every family and head, in from transformers and out to it again."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import plmx
from plmx.interop import signature
from plmx.interop.export import export
from plmx.interop.hf import writer
from plmx.interop.signature import ModelInputs
from plmx.interop.sources import open_model
from plmx.kernels.positions import log_buckets
from tests import support
from tests.interop import toys

CLASSES = {
  "Model": "none",
  "ForMaskedLM": "masked_lm",
  "ForSequenceClassification": "sequence",
  "ForTokenClassification": "tagging",
  "ForQuestionAnswering": "span",
  "ForMultipleChoice": "choice",
}
FAMILIES = ("Bert", "Roberta", "DistilBert", "Electra", "MPNet", "ModernBert", "DebertaV2")
CASES = [
  *((family, ending) for family in FAMILIES for ending in CLASSES),
  ("Bert", "ForPreTraining"),
  ("XLMRoberta", "ForSequenceClassification"),
]
DEBERTA = {"relative_attention": True, "position_biased_input": False, "share_att_key": True}
DEBERTA |= {"norm_rel_ebd": "layer_norm", "pos_att_type": "p2c|c2p", "position_buckets": 8}
OUR_NAMES = {"prediction_logits": "logits", "seq_relationship_logits": "pair_logits"}


def assert_same_outputs(model, inputs, theirs):
  ours = signature.compiled(model)(ModelInputs(**inputs))
  theirs = {OUR_NAMES.get(name, name): x for name, x in theirs.items() if name != "pooler_output"}
  assert theirs
  for name, want in theirs.items():
    got = np.asarray(ours[name])
    if model.config.encoder == "deberta" and got.shape[:2] == inputs["input_ids"].shape:
      is_real = inputs["attention_mask"] > 0  # Its padding attends to padding too.
      got, want = got[is_real], np.asarray(want)[is_real]
    np.testing.assert_allclose(got.T if model.head.kind == "choice" else got, want, atol=1e-5)


def assert_same_params(got, want):
  assert jax.tree.structure(got) == jax.tree.structure(want)
  jax.tree.map(np.testing.assert_array_equal, got, want)


def their_model(family, ending, folder, activation="gelu", **changes):
  torch, transformers = support.need("torch"), support.need("transformers")
  settings = dict.fromkeys(("vocab_size", "hidden_size", "max_position_embeddings"), toys.WIDTH)
  settings |= {"num_hidden_layers": 2 if ending == "Model" else 1, "num_attention_heads": 4}
  if "Classification" in ending:
    settings["id2label"] = dict(enumerate(toys.LABELS))
  berts = {"intermediate_size": toys.WIDTH, "hidden_act": activation}
  roles = ("pad", "bos", "eos", "cls", "sep")
  own = {
    "Bert": berts,
    "DistilBert": {"hidden_dim": toys.WIDTH},
    "Electra": berts | {"embedding_size": 8},
    "MPNet": berts,
    "DebertaV2": berts | DEBERTA,
    "ModernBert": {"intermediate_size": toys.WIDTH, **{f"{role}_token_id": 0 for role in roles}},
  }.get(family, berts | {"type_vocab_size": 1, "layer_norm_eps": 1e-5})
  config = getattr(transformers, f"{family}Config")(**settings | own | changes)
  model = getattr(transformers, family + ending)(config).eval()
  torch.manual_seed(0)
  with torch.no_grad():
    for name, weight in model.named_parameters():
      weight.normal_(float(name.lower().endswith("norm.weight")), 0.2)
  model.save_pretrained(folder)
  kind = {"Roberta": "bpe", "MPNet": "bpe", "XLMRoberta": "unigram"}.get(family)
  (toys.roberta_like(kind) if kind else toys.wordpiece()).save(folder)
  return model


@pytest.mark.parametrize("family, ending", CASES)
def test_a_model_of_transformers_goes_in_and_out_unchanged(family, ending, tmp_path):
  torch, transformers = support.need("torch"), support.need("transformers")
  theirs = their_model(family, ending, tmp_path / "in", "gelu_new" if "Pre" in ending else "gelu")
  model = open_model(tmp_path / "in")
  assert (model.head.kind, model.skipped) == (CLASSES.get(ending, "masked_lm"), ())
  if "Classification" in ending:
    assert model.head.labels == toys.LABELS
  num_types = getattr(theirs.config, "type_vocab_size", 0)
  inputs = toys.inputs(pad_id=theirs.config.pad_token_id, num_types=num_types or 1)
  given = {k: torch.tensor(v[None] if "Choice" in ending else v) for k, v in inputs.items()}
  if not num_types:
    del given["token_type_ids"]
  with torch.no_grad():
    assert_same_outputs(model, inputs, theirs(**given))

  assert export(model, "hf", tmp_path / "out")["largest_difference"] == 0
  before, after = (
    safetensors.numpy.load_file(tmp_path / n / "model.safetensors") for n in ("in", "out")
  )
  assert_same_params(after, before)
  again, info = type(theirs).from_pretrained(tmp_path / "out", output_loading_info=True)
  assert not any(info.values()), info
  assert again.config.architectures == [family + ending]
  assert again.config.id2label == theirs.config.id2label
  with torch.no_grad():
    assert_same_outputs(model, inputs, again(**given))
  pair, want = ("Ab c", "d"), model.tokenizer.backend.encode("Ab c", "d")
  got = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(*pair)
  assert got["input_ids"] == want.ids
  assert got.get("token_type_ids") == (want.type_ids if family in ("Bert", "Electra") else None)


LOCAL = {"num_hidden_layers": 4, "local_attention": 10, "max_position_embeddings": 160}
CONVOLUTION = {"conv_kernel_size": 3, "conv_act": "gelu"}
BIASED = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)


@pytest.mark.parametrize(
  "family, ending, changes",
  [
    ("ModernBert", "ForMaskedLM", LOCAL | {"global_rope_theta": 50.0, "local_rope_theta": 7.0}),
    ("ModernBert", "ForSequenceClassification", LOCAL | BIASED | {"classifier_pooling": "mean"}),
    ("MPNet", "ForMaskedLM", {"num_hidden_layers": 2, "max_position_embeddings": 160}),
    ("DebertaV2", "ForMaskedLM", {"num_hidden_layers": 2, "max_relative_positions": 100}),
    ("DebertaV2", "ForMaskedLM", {"legacy": False, "type_vocab_size": 2}),
    ("DebertaV2", "ForSequenceClassification", {"num_hidden_layers": 2} | CONVOLUTION),
    ("Electra", "ForSequenceClassification", {"max_position_embeddings": 160}),
    ("DistilBert", "ForSequenceClassification", {"max_position_embeddings": 160}),
  ],
)
def test_long_rows_give_the_logits_and_gradients_of_transformers(family, ending, changes, tmp_path):
  """They reach past the windows, and into every bucket of distances."""
  torch = support.need("torch")
  theirs = their_model(family, ending, tmp_path / "in", **changes)
  model = open_model(tmp_path / "in")
  inputs = toys.inputs((150, 70, 3), theirs.config.pad_token_id, num_types=1)
  logits = theirs(*(torch.tensor(inputs[name]) for name in ("input_ids", "attention_mask"))).logits
  is_real = inputs["attention_mask"][..., None] if logits.ndim == 3 else np.ones(1)
  pull = (is_real * np.random.default_rng(0).normal(size=logits.shape)).astype(np.float32)
  pull /= np.linalg.norm(pull)
  (logits * torch.tensor(pull)).sum().backward()

  def pulled(params):
    ours = signature.all_outputs(model, params, ModelInputs(**inputs))["logits"]
    return (ours * pull).sum(), ours

  gradients, ours = jax.jit(jax.grad(pulled, has_aux=True))(model.params)
  np.testing.assert_allclose(is_real * ours, is_real * logits.detach().numpy(), atol=1e-5)
  with torch.no_grad():
    for weight in theirs.parameters():
      weight.copy_(weight.grad)
  theirs.save_pretrained(tmp_path / "in")
  want = open_model(tmp_path / "in").params
  jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), gradients, want)

  export(model, "hf", tmp_path / "out")
  assert open_model(tmp_path / "out").config == model.config
  assert export(model, "onnx", tmp_path / "onnx", 150)["largest_difference"] < 1e-4


@pytest.mark.parametrize(
  "changes, words",
  [
    ({"mlp_bias": True}, "mlp_bias is True"),
    ({"layer_types": ["sliding_attention"]}, "every nth layer"),
    ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_type is 'yarn'"),
    ({"classifier_activation": "silu"}, "classifier_activation is 'silu'"),
  ],
)
def test_another_kind_of_modernbert_is_refused(changes, words, tmp_path):
  export(toys.model(toys.HEADS["masked_lm"], encoder="modernbert"), "hf", tmp_path)
  config = json.loads((tmp_path / "config.json").read_text())
  (tmp_path / "config.json").write_text(json.dumps(config | changes))
  with pytest.raises(plmx.Error, match=words):
    open_model(tmp_path)


@pytest.mark.parametrize(
  "changes, words",
  [
    ({"share_att_key": False}, "share_att_key is False"),
    ({"pos_att_type": "c2p"}, "pos_att_type is"),
    ({"position_biased_input": True}, "position_biased_input is True"),
    ({"conv_kernel_size": 3, "conv_act": "tanh"}, "conv_act is 'tanh'"),
    ({"position_buckets": -1}, "position_buckets is unset"),
  ],
)
def test_another_kind_of_deberta_is_refused(changes, words, tmp_path):
  export(toys.model(toys.HEADS["none"], encoder="deberta"), "hf", tmp_path)
  config = json.loads((tmp_path / "config.json").read_text())
  (tmp_path / "config.json").write_text(json.dumps(config | changes))
  with pytest.raises(plmx.Error, match=words):
    open_model(tmp_path)


def test_debertas_released_buckets_are_those_of_transformers():
  torch = support.need("torch")
  support.need("transformers")
  from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

  want = (make_log_bucket_position(torch.arange(-2000, 2001), 256, 512) + 256).clamp(0, 511)
  np.testing.assert_array_equal(np.pad(log_buckets(256, 512), 2000 - 512, "edge"), want)


def test_debertas_newer_vocabulary_head_is_skipped_where_transformers_skips_it(tmp_path):
  their_model("DebertaV2", "ForMaskedLM", tmp_path, legacy=False)
  config = json.loads((tmp_path / "config.json").read_text())
  del config["legacy"], config["architectures"]
  (tmp_path / "config.json").write_text(json.dumps(config))
  model = open_model(tmp_path)
  assert model.head.kind == "none" and "lm_predictions.lm_head.bias" in model.skipped


@pytest.mark.parametrize(
  "changes", [{"window": 40}, {"norm": "pre"}, {"head_layout": "distilbert"}]
)
def test_a_block_that_transformers_lacks_is_not_exported_as_bert(changes, tmp_path):
  export(toys.model(toys.HEADS["none"], num_layers=2, **changes), "hf", tmp_path)
  assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "plmx"


def test_a_roberta_head_that_ignores_its_configs_activation_goes_neither_way(tmp_path, capsys):
  their_model("Roberta", "ForMaskedLM", tmp_path / "in", "gelu_new")
  model = open_model(tmp_path / "in")
  assert model.head.kind == "none" and "its activation" in capsys.readouterr().err
  ours = toys.model(
    toys.HEADS["masked_lm"], None, model.tokenizer, position_offset=2, activation="gelu_tanh"
  )
  with pytest.raises(plmx.Error, match="no masked_lm head for roberta with model.activation"):
    export(ours, "hf", tmp_path / "out")


def test_shards_and_half_precision_are_read(tmp_path):
  theirs = their_model("Bert", "ForPreTraining", tmp_path / "whole").bfloat16()
  shutil.copytree(tmp_path / "whole", tmp_path / "parts", ignore=lambda *_: ["model.safetensors"])
  theirs.save_pretrained(tmp_path / "parts", max_shard_size="8KB")
  theirs.float().save_pretrained(tmp_path / "whole")
  assert len(list(tmp_path.glob("parts/model-*.safetensors"))) > 2
  assert_same_params(open_model(tmp_path / "parts").params, open_model(tmp_path / "whole").params)


def test_an_encoder_without_a_pooler_loads_with_nothing_missing(tmp_path):
  export(toys.model(toys.HEADS["none"]), "hf", tmp_path)
  load = support.need("transformers").AutoModel.from_pretrained
  assert not any(load(tmp_path, output_loading_info=True)[1].values())
  assert "no trained pooler" in (tmp_path / "README.md").read_text()


@pytest.fixture(scope="module")
def nezha(tmp_path_factory):
  """A NEZHA with each head, and the folder in which transformers 4.41.2 has read its export."""
  root, models = tmp_path_factory.mktemp("nezha"), {}
  np.savez(root / "inputs.npz", **toys.inputs())
  for name, head in toys.HEADS.items():
    tokenizer = toys.roberta_like("bpe") if name == "span" else toys.wordpiece()
    models[name] = toys.model(head, tokenizer=tokenizer, encoder="nezha", relative_clip=4)
    (root / name).mkdir()
    tokenizer.save(root / name)
    writer.write(models[name], root / name, toys.WIDTH)
  support.with_transformers4(Path(__file__).with_name("nezha_oracle.py"), root)
  return lambda name: (models[name], root / name)


@pytest.mark.parametrize("head", toys.HEADS)
def test_nezha_goes_out_to_transformers_4_and_comes_back(nezha, head):
  model, folder = nezha(head)
  found = json.loads((folder / "found.json").read_text())
  assert not any(found["info"].values()), found["info"]
  assert_same_outputs(model, toys.inputs(), found["outputs"])
  assert found["ids"]["input_ids"] == model.tokenizer.backend.encode("Ab c", "d").ids
  if head in ("sequence", "tagging"):
    assert tuple(found["labels"].values()) == toys.LABELS

  model.tokenizer.save(folder / "theirs")
  again = open_model(folder / "theirs")
  assert (again.config, again.head, again.skipped) == (model.config, model.head, ())
  assert_same_params({name: again.params[name] for name in model.params}, model.params)


def test_nezha_is_read_in_its_authors_layout(nezha, tmp_path):
  model, folder = nezha("pretraining")
  config = json.loads((folder / "config.json").read_text())
  config = {
    k: v for k, v in config.items() if k not in ("model_type", "architectures", "plmx", "auto_map")
  }
  (tmp_path / "bert_config.json").write_text(json.dumps(config))
  (tmp_path / "vocab.txt").write_text("\n".join(model.tokenizer.pieces(range(toys.WIDTH))))
  shutil.copy(folder / "authors.bin", tmp_path / "pytorch_model.bin")
  again = open_model(tmp_path)
  assert (again.config, again.head) == (model.config, model.head)
  assert_same_params(again.params, model.params)
