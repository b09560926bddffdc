"""The object that `plmx.load` returns, and `plmx embed`."""

import jax
import numpy as np
import pytest

import plmx
from plmx.inference.batching import Row, run_in_buckets
from plmx.inference.embedding import plan_rows
from plmx.inference.model import Model
from plmx.interop.export import export
from plmx.models.config import ENCODERS
from plmx.models.layers import Tokens
from plmx.models.pooling import Pooling
from tests import support
from tests.interop import toys

TEXTS = ["a b c " * 7, "d", "", "e f " * 4, "ab cd", "g " * 30]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  folder = tmp_path_factory.mktemp("model")
  export(toys.model(num_layers=2), "hf", folder)
  return folder


@pytest.fixture(scope="module")
def model(folder):
  return plmx.load(folder)


@pytest.fixture(scope="module")
def theirs(folder):
  """What transformers computes for one unpadded row."""
  torch = support.need("torch")
  model = support.need("transformers").AutoModelForPreTraining.from_pretrained(folder)
  return torch.no_grad()(lambda ids: model(torch.tensor([ids]), output_hidden_states=True))


def test_tokenize_and_decode_keep_the_special_tokens(model):
  ids = model.tokenize(["Ab [MASK] c", ""])
  assert ids == [[2, 5, 20, 4, 7, 3], [2, 3]]
  assert model.decode(ids) == [model.decode(ids[0]), "[CLS] [SEP]"]
  assert model.decode(np.array(ids[0])) == "[CLS] ab [MASK] c [SEP]"


@pytest.mark.parametrize(
  "pooling, layers",
  [("cls", None), ("mean", [2]), ("first_last_mean", [1, 2]), ("embedding_last_mean", [0, 2])],
)
def test_each_pooling_equals_a_text_at_a_time_in_transformers(model, theirs, pooling, layers):
  states = [np.concatenate(theirs(ids).hidden_states) for ids in model.tokenize(TEXTS)]
  want = [s[layers].mean((0, 1)) if layers else s[-1, 0] for s in states]
  np.testing.assert_allclose(model.embed(TEXTS, pooling), np.array(want), atol=1e-5, strict=True)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_texts_that_share_a_row_get_the_vectors_of_a_row_each(encoder):
  model = Model(toys.model(toys.HEADS["none"], encoder=encoder, relative_clip=4))
  texts = [" ".join(toys.LETTERS[n % 5 : n % 5 + n % 9]) for n in range(20)]
  rows = [
    Row(ids, model.tokenizer.backend.encode(text).type_ids)
    for text, ids in zip(texts, model.tokenize(texts), strict=True)
  ]
  alone = [
    x["last_hidden_state"][: len(row.ids)] for x, row in zip(model.run(rows), rows, strict=True)
  ]
  np.testing.assert_allclose(model.embed(texts), [x.mean(0) for x in alone], atol=1e-5)


def test_many_texts_fill_rows_of_few_lengths_on_every_device(model):
  lengths = np.random.default_rng(0).geometric(1 / 30, 3000).clip(3, 512)
  planned = plan_rows(lengths, 512, 8)
  rows = [(length, row) for length, some in planned.items() for row in some]
  assert sorted(n for _, row in rows for n in row) == list(range(3000))
  assert all(lengths[row].sum() <= length and len(row) <= 8 for length, row in rows)
  assert set(planned) <= {64, 256, 512} and sum(n for n, _ in rows) < 1.05 * lengths.sum()
  np.testing.assert_allclose(
    model.embed(TEXTS * 100), np.tile(model.embed(TEXTS), (100, 1)), atol=1e-5
  )


def test_fill_mask_gives_the_probabilities_of_each_mask(model, theirs):
  text = "a [MASK] c [MASK]"
  want = theirs(model.tokenize([text])[0]).prediction_logits[0, [2, 4]].softmax(-1).topk(3)
  got = model.fill_mask(text, top_k=3)
  assert [[guess["id"] for guess in mask] for mask in got] == want.indices.tolist()
  np.testing.assert_allclose([[g["score"] for g in mask] for mask in got], want.values, atol=1e-6)


def test_module_and_params_are_plain_flax(model):
  ids = np.array(model.tokenize(["a b c"]))
  tokens = Tokens(ids, 0 * ids, 0 * ids + 1, np.arange(5)[None])
  states = jax.jit(lambda p: model.module.apply({"params": p}, tokens, method="states"))(
    model.params
  )
  assert list(model.params["encoder"]) == ["embeddings", "layer_0", "layer_1"]
  np.testing.assert_allclose(model.hidden_states(ids), states[-1], atol=1e-5)


def test_padding_on_the_left_does_not_move_positions_that_count_from_the_padding_id():
  roberta = {"position_offset": 2, "num_token_types": 1, "tokenizer": toys.roberta_like("bpe")}
  model = Model(toys.model(toys.HEADS["none"], **roberta))
  states = model.hidden_states(
    [[1, 1, 0, 7, 2], [0, 7, 2, 1, 1]], [[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]
  )
  np.testing.assert_allclose(states[0, 2:], states[1, :3], atol=1e-5)
  with pytest.raises(plmx.Error, match="has no head over the vocabulary"):
    model.fill_mask("a [MASK]")


def test_many_lengths_run_in_few_shapes_and_come_back_in_order():
  lengths, shapes = np.random.default_rng(0).integers(1, 301, 2000), set()

  def echo(_, inputs):
    shapes.add(inputs.input_ids.shape)
    inputs = jax.device_get(inputs)
    return inputs.input_ids[:, 0], inputs.attention_mask.sum(1)

  rows = [Row([n] * length, [0] * length) for n, length in enumerate(lengths)]
  assert run_in_buckets(echo, None, rows, 0, 300) == list(enumerate(lengths))
  assert sorted(length for _, length in shapes) == [16, 32, 64, 128, 256, 300]


@pytest.mark.parametrize(
  "call, message",
  [
    (
      lambda m: m.hidden_states([[2, 32]]),
      r"input_ids\[0, 1\] is 32, but this model takes 0 to 31",
    ),
    (lambda m: m.hidden_states([[2, -1]]), r"input_ids\[0, 1\] is -1"),
    (lambda m: m.hidden_states([[2, 1.5]]), "must hold whole numbers"),
    (lambda m: m.hidden_states([[2, 3], [2]]), "differ in length"),
    (lambda m: m.hidden_states([2, 3]), r"needs \[rows, tokens\]"),
    (lambda m: m.hidden_states([[2] * 33]), "has 33 tokens, but the model's positions end"),
    (lambda m: m.hidden_states([[2, 3]], [[1]]), "attention_mask has the shape"),
    (lambda m: m.hidden_states([[2, 3]], None, [[0, 2]]), r"token_type_ids\[0, 1\] is 2"),
    (lambda m: m.decode([99]), r"ids\[0\] is 99"),
    (lambda m: m.fill_mask("a b"), r"needs a text with \[MASK\]"),
    (lambda m: m.fill_mask("a " * 40 + "[MASK]"), "has 43 tokens"),
    (lambda m: m.embed("a b"), r"Write \[text\]"),
    (lambda m: m.embed(["a", float("nan")]), r"texts\[1\] is nan"),
    (lambda m: m.embed(["\udcff"]), "not valid Unicode"),
    (lambda m: m.embed(["a"], "max"), "The pooling is 'max'"),
  ],
)
def test_bad_input_is_named(model, call, message):
  with pytest.raises(plmx.Error, match=message):
    call(model)


def test_a_pooling_that_plmx_lacks_is_refused_only_when_it_is_needed(tmp_path):
  export(toys.model(toys.HEADS["none"], Pooling("cls")), "hf", tmp_path)
  modules = tmp_path / "modules.json"
  modules.write_text(modules.read_text().rstrip("]\n") + ', {"type": "x.Dense", "path": "2"}]')
  model = plmx.load(tmp_path)
  with pytest.raises(plmx.Error, match=r"The pooling is 'cls \+ Dense'"):
    model.embed(["a"])
  assert model.pooling("mean").kind == "mean"


def test_embed_writes_a_row_for_each_line_and_counts_what_it_cut(
  model, folder, tmp_path, capsys, monkeypatch
):
  monkeypatch.setattr("plmx.inference.batching._TEXTS_AT_ONCE", 4)
  data, output = tmp_path / "texts.txt", tmp_path / "out/vectors.npy"
  data.write_bytes("\r\n".join([*TEXTS, "g " * 31]).encode("utf-16"))
  arguments = "embed", folder, "--data", data, "--output", output
  status, (result,), log = support.command(capsys, *arguments)
  assert (status, result["examples"], result["truncated"]) == (0, 7, 1)
  assert "1 blank line" in log and "1 of 7 texts are longer than the model's 32 tokens" in log
  np.testing.assert_allclose(np.load(output), model.embed([*TEXTS, TEXTS[-1]]), atol=1e-6)

  status, _, log = support.command(capsys, *arguments)
  assert status == 2 and "already exists" in log
  output.unlink()
  status, _, log = support.command(capsys, "embed", tmp_path, *arguments[2:])
  assert status == 2 and not list(output.parent.iterdir())
