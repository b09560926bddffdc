"""A run starts from a trained head as it is, and its targets may be of any size."""

import dataclasses
import json
import lzma

import numpy as np
import pytest
import safetensors.numpy

import plmx
from plmx.checkpoints.label_layer import inherit, inherit_regression, labels_to_keep
from plmx.data import tables
from plmx.data.tables.records import Options
from plmx.data.tokenizers.wordpiece import SPECIAL_TOKENS, wordpiece_tokenizer
from plmx.interop.export import export
from plmx.models.heads import TRAINED_HERE, Head
from plmx.tasks.finetuning.span import Span
from plmx.train.trainer import Trainer, make_task
from tests import support
from tests.interop import toys as models
from tests.tasks.finetuning import toys

LAYER = {"kernel": np.array([[1.0, 2, 3], [4, 5, 6]]), "bias": np.array([7.0, 8, 9])}


@pytest.mark.parametrize(
  "old, is_ours, new, labels, biases",
  [
    ("c b a", True, "a b c", "c b a", [7, 8, 9]),
    ("C B A", False, "a b c", "c b a", [7, 8, 9]),
    ("c b a", True, "a c", "c b a", [7, 8, 9]),
    ("c b a", True, "a b c d", "a b c d", [9, 8, 7, 0]),
    ("c b a", False, "0 1 2", "0 1 2", [7, 8, 9]),
    ("2 0 1", False, "0 1 2", "2 0 1", [7, 8, 9]),
    ("c b a", True, "0 1 2", "0 1 2", None),
    ("0 1 2", True, "0 1", "0 1", None),
    ("c b a", True, "a b d", "a b d", None),
    ("LABEL_0 LABEL_1 LABEL_2", False, "a b c", "a b c", None),
  ],
)
def test_which_output_each_label_starts_with(old, is_ours, new, labels, biases):
  old = Head("sequence", tuple(old.split()), "classify", {TRAINED_HERE: is_ours})
  new = Head("sequence", tuple(new.split()), "classify")
  new = dataclasses.replace(new, labels=labels_to_keep(old, new))
  layer = inherit(LAYER, old, new)
  assert new.labels == tuple(labels.split())
  if biases is None:
    assert layer == {}
  else:
    assert layer["bias"].tolist() == biases
    assert layer["kernel"][0].tolist() == [max(bias - 6, 0) for bias in biases]
  # A resumed run starts from its own head, and must come to the same one.
  own = dataclasses.replace(new, options={TRAINED_HERE: True})
  assert (
    labels_to_keep(own, dataclasses.replace(new, labels=tuple(sorted(new.labels)))) == own.labels
  )


def step_zero(config):
  trainer = Trainer(*make_task(config))
  state, frozen = trainer.init()
  return trainer.evaluate(state.params, frozen).scores


def lettered(count, seed):
  rng = np.random.default_rng(seed)
  return [" ".join(rng.choice(list("abcdefghij"), 5)) for _ in range(count)], rng


@pytest.mark.parametrize(
  "kind, labels, targets, changes",
  [
    ("regress", ("LABEL_0",), [0.5, 1.25, 3.0], {}),
    ("classify", ("No", "Maybe", "Yes"), ["yes", "no"], {}),
    ("classify", ("c", "b", "a"), ["a", "b", "c"], {"data__labels": ("b", "a", "c")}),
  ],
)
def test_step_zero_scores_as_evaluate_does(kind, labels, targets, changes, tmp_path, capsys):
  start = tmp_path / "start"
  export(models.model(Head("sequence", labels, kind)), "hf", start)
  config = toys.config(kind, tmp_path, init_from=str(start), **changes)
  for name, seed in [("train", 0), ("dev", 1)]:
    texts, rng = lettered(40, seed)
    records = [{"text": text, "label": rng.choice(targets).item()} for text in texts]
    support.write_jsonl(tmp_path / f"{name}.jsonl", records)
  _, (want,), _ = support.command(capsys, "evaluate", start, "--data", config.data.eval_path)
  want.pop("per_label", None)
  got = step_zero(config)
  assert {name: got[f"eval/{name}"] for name in want} == pytest.approx(want, abs=1e-5)


def test_a_cross_encoder_keeps_its_head(real_data, tmp_path, capsys):
  model = support.hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
  with lzma.open(real_data / "tasks/stsb/sts-dev.csv.xz", "rt") as file:
    rows = [line.rstrip("\n").split("\t")[4:7] for line in file][:96]
  records = [{"sentence1": a, "sentence2": b, "score": float(score)} for score, a, b in rows]
  config = support.changed(plmx.get_config("finetune:regress"), init_from=model, mesh__data=1)
  config.data.path = str(support.write_jsonl(tmp_path / "train.jsonl", records[::2]))
  config.data.eval_path = str(support.write_jsonl(tmp_path / "dev.jsonl", records[1::2]))
  _, (want,), _ = support.command(capsys, "evaluate", model, "--data", config.data.eval_path)
  got = step_zero(config)
  assert {name: got[f"eval/{name}"] for name in want} == pytest.approx(want, rel=1e-4)
  assert want["spearman"] > 0.7


@pytest.mark.parametrize("scale", [[2000.0, 10.0], [3e5, 1e5], [0.0, 1e-6]])
def test_a_head_in_other_units_keeps_its_ranking_and_is_brought_within_reach(scale):
  layer = {"kernel": np.array([[3.0], [-1.0]]), "bias": np.array([0.5])}
  old, new = (
    Head("sequence", ("x",), "regress"),
    Head("sequence", ("x",), "regress", {"scale": scale}),
  )
  moved = inherit_regression(layer, old, new)
  assert (moved["kernel"].tolist(), moved["bias"].tolist()) == ([[1.5], [-0.5]], [0])


def test_scores_on_any_scale_are_learned_alike_and_come_back_in_their_units(tmp_path):
  results = {}
  for name, (offset, unit) in {"small": (0, 1e-3), "prices": (250_000, 80_000)}.items():
    config = toys.config("regress", tmp_path / name, data__drop_overlap=False)
    for split, count, seed in [("train", 150, 0), ("dev", 37, 1)]:
      records = toys.records("regress", count, seed)
      records = [record | {"score": offset + unit * record["score"]} for record in records]
      support.write_jsonl(tmp_path / name / f"{split}.jsonl", records)
    results[name] = plmx.run(config, tmp_path / name / "run")["eval/mse"] / unit**2
    assert results[name] < 0.01  # The mean alone gives 0.17.
  losses = [support.history(tmp_path / name / "run", "loss")[0] for name in results]
  assert losses[0] == pytest.approx(losses[1], rel=1e-3)

  model, gold = plmx.load(tmp_path / "prices/run"), np.array([r["score"] for r in records])
  said = np.array([one["score"] for one in model.predict(records)])
  assert np.mean((said - gold) ** 2) / unit**2 == pytest.approx(results["prices"], rel=1e-3)

  # Each export's own last layer gives prices, so no program needs to know of a scale.
  for form in ("hf", "orbax"):
    model.export(tmp_path / form, form)
    exported = plmx.load(tmp_path / form)
    assert "scale" not in exported.head.options
    np.testing.assert_allclose([one["score"] for one in exported.predict(records)], said, rtol=1e-5)
  assert safetensors.numpy.load_file(tmp_path / "hf/model.safetensors")["classifier.bias"] > 200_000

  again = step_zero(support.changed(config, init_from=str(tmp_path / "hf")))
  assert again["eval/mse"] / unit**2 == pytest.approx(results["prices"], rel=1e-3)

  inputs = model.tokenizer.backend.encode(records[0]["text"]).ids
  inputs = {
    "input_ids": inputs,
    "attention_mask": [1] * len(inputs),
    "token_type_ids": [0] * len(inputs),
  }
  model.export(tmp_path / "onnx", "onnx")
  session = support.need("onnxruntime").InferenceSession(tmp_path / "onnx/model.onnx")
  (logits,) = session.run(["logits"], {name: np.array([x]) for name, x in inputs.items()})
  assert logits.item() == pytest.approx(said[0], rel=1e-4)
  torch, transformers = support.need("torch"), support.need("transformers")
  theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf")
  logits = theirs(**{name: torch.tensor([x]) for name, x in inputs.items()}).logits
  assert logits.item() == pytest.approx(said[0], rel=1e-4)


def test_the_scale_comes_from_no_row_that_is_scored(tmp_path):
  records = [{"text": f"cat {n}", "score": n**2} for n in range(50)]
  path = str(support.write_jsonl(tmp_path / "all.jsonl", records))
  task = make_task(toys.config("regress", tmp_path, data__path=path, data__eval_path=None))[0]
  found = [task.batch(step, np.arange(16)) for step in range(3)]
  trained = np.concatenate([batch["targets"][batch["is_real"]] for batch in found])
  assert len(trained) == task.train_rows < 50
  assert task.head.options["scale"] == pytest.approx([trained.mean(), trained.std()])
  plain = toys.config("regress", tmp_path, task__standardize=False)
  assert "scale" not in make_task(plain)[0].head.options


def test_the_answer_limit_holds_every_answer_that_is_trained_on(tmp_path):
  def asked(length):
    answer = " ".join(["cat"] * length)
    answers = {"text": [answer], "answer_start": [4]}
    return {"question": "very", "context": f"red {answer} blue", "answers": answers}

  def limit(longest, **changes):
    path = str(support.write_jsonl(tmp_path / "long.jsonl", [asked(2), asked(longest)] * 5))
    config = toys.config("span", tmp_path, data__path=path, data__seq_len=96, **changes)
    return set(make_task(config)[0].batch(0, np.arange(16))["most_tokens"].tolist())

  assert (limit(45), limit(5), limit(45, task__max_answer_tokens=9)) == ({45}, {30}, {9})


def test_a_model_from_elsewhere_may_give_longer_answers_in_chinese():
  kind = Span(models.wordpiece(), Head("span", options={"seq_len": 32}))
  records = [{"question": "a", "context": text} for text in ("a b c d 北京", "北京是首都 a")]
  rows = kind.encode(kind.examples(tables.table_of(records), Options(labelled=False)))
  assert rows.by_row["most_tokens"].tolist() == [30, 64]


def test_xlnet_keeps_a_trained_head_with_independent_ends(tmp_path):
  changes = {"model__encoder": "xlnet", "data__tokenizer_kind": "unigram"}
  config = toys.config("span", tmp_path, task__span_head="independent", steps=1, **changes)
  plmx.run(config, tmp_path / "start")
  task = make_task(toys.config("span", tmp_path, init_from=str(tmp_path / "start")))[0]
  assert task.head.kind == "span"


def colour_words():
  pieces = [*SPECIAL_TOKENS, *toys.COLOURS, *toys.OTHERS]
  return wordpiece_tokenizer(pieces, lowercase=True, strip_accents=True, source="toy")


def test_rows_are_as_long_as_the_trained_head_reads_them(tmp_path):
  def length(head, positions):
    start = tmp_path / f"{head.kind}{positions}"
    export(models.model(head, tokenizer=colour_words(), max_positions=positions), "orbax", start)
    config = toys.config("regress", tmp_path, init_from=str(start))
    config.data.seq_len = plmx.get_config("finetune:regress").data.seq_len
    return make_task(config)[0].config.data.seq_len

  trained, plain = Head("sequence", ("LABEL_0",), "regress"), Head("none")
  assert [length(trained, 600), length(trained, 40), length(plain, 600)] == [512, 40, 256]


def test_a_question_is_cut_only_at_half_a_row():
  kind = Span(models.wordpiece(), Head("span", options={"seq_len": 203}))
  records = [{"question": "a " * count, "context": "b c"} for count in (90, 150)]
  rows = kind.encode(kind.examples(tables.table_of(records), Options(labelled=False)))
  assert rows.lengths.tolist() == [90 + 2 + 3, 100 + 2 + 3]


def test_a_start_does_not_lose_its_own_attention_function_unasked(tmp_path):
  export(models.model(Head("none"), tokenizer=colour_words()), "orbax", tmp_path / "start")
  description = json.loads((tmp_path / "start/model.json").read_text())
  description["model"]["attention"] = "mine:attend"
  (tmp_path / "start/model.json").write_text(json.dumps(description))
  config = toys.config("classify", tmp_path, init_from=str(tmp_path / "start"))
  with pytest.raises(plmx.Error, match="trained with mine:attend"):
    make_task(config)
  assert make_task(support.changed(config, model__attention="xla"))[0].init_model
