import math

import jax
import numpy as np
import pytest

import plmx
from plmx.checkpoints import saved_model
from plmx.data.corpus import Corpus
from plmx.data.embeddings.views import read_views
from plmx.data.tables.records import Options
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.data.tokenizers.wordpiece import SPECIAL_TOKENS
from plmx.data_pipelines.prepare import prepare
from plmx.tasks.base import Context, configured
from plmx.tasks.embedding_losses import anchor_losses, find_negatives
from plmx.tools.run_groups import Group, read_run
from plmx.train import memory
from plmx.train.step import Microbatches, gradients
from plmx.train.trainer import Trainer, make_task
from tests import support

THINGS = ("red", "blue", "green", "cat", "dog", "house", "river", "tree")


def write_data(folder):
  """Sentences are alike if they name the same thing, whatever their other words."""
  rng = np.random.default_rng(0)

  def about(thing):
    words = [THINGS[thing % 8], *rng.choice(["a", "the", "of", "is", "so", "very"], 4)]
    return " ".join(rng.permutation(words))

  rows = [f"{about(n)},{about(n)},{about(n + rng.integers(1, 8))}\n" for n in range(300)]
  (folder / "triplets.csv").write_text("sent0,sent1,hard_neg\n" + "".join(rows))
  rows = [f"{about(n)}\t{about(n + n // 8 % 2)}\t{5 - 5 * (n // 8 % 2)}\n" for n in range(48)]
  (folder / "dev.tsv").write_text("sentence1\tsentence2\tscore\n" + "".join(rows))
  (folder / "lines.txt").write_text("".join(f"{about(n)}\n" for n in range(40)))


def config_of(folder, variant="prompts", **changes):
  write_data(folder)
  small = {"data.path": str(folder / "triplets.csv"), "data.eval_path": str(folder / "dev.tsv")}
  small |= {"model.hidden_size": 16, "model.mlp_size": 16, "model.init_std": 0.2, "mesh.data": 1}
  small |= {"model.prompts.length": 2, "batch_size": 32, "steps": 4}
  return support.changed(
    support.changed(plmx.get_config(f"promcse_tiny:{variant}"), **small), **changes
  )


def losses(degrees, texts=None, is_real=(True, True)):
  angles = np.radians(degrees)
  vectors = 3 * np.stack([np.cos(angles), np.sin(angles)], -1)
  texts = np.arange(angles.size).reshape(angles.shape) if texts is None else np.array(texts)
  texts = texts.astype(np.uint32)
  each = anchor_losses(vectors, find_negatives(texts, np.array(is_real)), 0.05, 0.2)
  return [float(x.mean(where=np.array(is_real))) for x in each]


def test_the_losses_have_their_known_values():
  assert losses([[0, 30, 40], [90, 80, 180]]) == pytest.approx([0.064052, 0.050010], abs=1e-6)
  assert losses([[0, 30], [90, 80]])[0] == pytest.approx(3.1243e-5, rel=1e-4)
  assert losses(np.zeros((2, 3))) == pytest.approx([np.log(4), 0.2])


def test_copies_and_filler_rows_are_no_negatives():
  same = np.zeros((2, 3))
  assert losses(same, [[1, 2, 3], [1, 4, 5]])[0] == pytest.approx(np.log(3))  # One premise twice.
  assert losses(same, [[1, 2, 3], [4, 2, 5]])[0] == pytest.approx(np.log(3))
  assert losses(same, is_real=(True, False))[0] == pytest.approx(np.log(2))
  assert losses(same[:, :2], [[1, 1], [1, 1]]) == [0, 0]


def test_256_rows_in_micro_batches_of_32_give_the_whole_gradient_in_less_memory(tmp_path):
  task = make_task(config_of(tmp_path, batch_size=256, task__hinge_weight=10.0))[0]
  task = configured(task, {"model.dtype": "float32"})
  params, frozen = jax.jit(task.init)(jax.random.key(0))

  def run(count, rows=256):
    batch = task.batch(task.largest_step, np.arange(rows))
    step = jax.jit(
      lambda p, b: gradients(task, Microbatches(count, 1), p, b, Context(True, frozen, None, None))
    )
    compiled = step.lower(params, batch).compile()
    return compiled(params, batch)[:2], memory.bytes_needed(compiled)

  (whole, large), (cached, small), (part, least) = run(1), run(8), run(1, 32)
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), whole, cached)
  assert abs(part[1]["loss"] - whole[1]["loss"]) > 1  # Fewer negatives are another objective.
  logits = 256 * 512 * 4
  assert small < least + 4 * logits < large / 2


def test_devices_change_no_loss_and_a_sentences_views_differ(tmp_path):
  def first_step(**changes):
    config = config_of(tmp_path, data__path=str(tmp_path / "lines.txt"), **changes)
    trainer = Trainer(*make_task(config))
    state, frozen = trainer.init()
    batch = trainer.task.batch(0, np.arange(4))
    metrics = trainer.step(state, frozen, trainer.inputs(0))[1]
    return trainer.task, batch, [metrics["loss"], metrics["grad_norm"]]

  task, batch, one = first_step()
  np.testing.assert_allclose(first_step(mesh__data=4, microbatch_size=4)[2], one, rtol=1e-4)
  params, frozen = jax.jit(task.init)(jax.random.key(0))
  views = jax.jit(
    lambda: task.forward(params, batch, Context(True, frozen, None, None)).outputs[0]
  )()
  assert (batch["ids"][:, 0] == batch["ids"][:, 1]).all() and task.pooling.kind == "cls"
  assert np.abs(views[:, 0] - views[:, 1]).max(-1).min() > 0.01


def test_only_prompts_and_pooler_learn_and_they_travel_with_the_model(tmp_path, capsys):
  config, run = config_of(tmp_path, data__test_path=str(tmp_path / "dev.tsv")), tmp_path / "run"
  config.model.dtype = "float32"
  result, model = plmx.run(config, run), plmx.load(run)
  (learned, *_), frozen = Trainer(*make_task(config)).init()
  stored = saved_model.restore(run / "checkpoints/4/params")
  assert jax.tree.structure(stored) == jax.tree.structure(learned) and list(stored["encoder"]) == [
    "prompts"
  ]
  assert (
    (stored["encoder"]["prompts"]["table"] != learned["encoder"]["prompts"]["table"])
    .any((0, 2))
    .all()
  )
  kept = {name: model.params["encoder"][name] for name in frozen["encoder"]}
  jax.tree.map(np.testing.assert_array_equal, kept, frozen["encoder"])
  assert Group([read_run(run)]).metric == "eval/spearman"
  assert "Density by gold score" in (run / "report.html").read_text()

  for form in ("onnx", "hf"):
    model.export(tmp_path / form, form, max_length=32)
  _, (scores,), _ = support.command(
    capsys, "evaluate", tmp_path / "hf", "--data", tmp_path / "dev.tsv"
  )
  assert scores == pytest.approx({name: result[f"test/{name}"] for name in scores}, abs=1e-4)


def test_simcse_learns_what_is_alike_and_loads_in_sentence_transformers(tmp_path):
  config = config_of(
    tmp_path, "simcse", steps=120, optimizer__learning_rate=0.01, model__num_layers=1
  )
  config.model.dropout = config.model.attention_dropout = 0.0  # Too noisy for so narrow a model.
  assert plmx.run(config, tmp_path / "run")["eval/spearman"] > 0.8
  model, texts = plmx.load(tmp_path / "run"), ["a red so", "the cat"]
  model.export(tmp_path / "hf", "hf")
  peer = support.need("sentence_transformers").SentenceTransformer(
    str(tmp_path / "hf"), device="cpu"
  )
  np.testing.assert_allclose(peer.encode(texts), model.embed(texts), atol=1e-5)
  task = make_task(config_of(tmp_path, init_from=str(tmp_path / "hf")))[0]
  assert task.new_layers() == () and task.init_model.pooling.kind == "pooler"


@pytest.mark.parametrize("views", ["sentences", "titles", "links"])
def test_a_corpus_gives_pairs_that_keep_clear_of_the_held_out(views, tmp_path):
  pages = [
    {"id": n, "title": f"t{n}", "text": f"w{n} one. Two w{n}.", "links": [(n + 1) % 60]}
    for n in range(60)
  ]
  source = str(support.write_jsonl(tmp_path / "pages.jsonl", pages))
  task = make_task(
    config_of(tmp_path, data__path=source, data__eval_path=None, data__views=views, batch_size=128)
  )[0]
  batch = task.batch(0, np.arange(128))
  numbers = [
    [
      int("".join(filter(str.isdigit, task.tokenizer.backend.decode(ids.tolist()).split(".")[0])))
      for ids in row
    ]
    for row in batch["ids"][batch["is_real"]]
  ]
  assert all(second == (first + (views == "links")) % 60 for first, second in numbers)
  assert (
    len({first for first, _ in numbers})
    in {"sentences": [60], "titles": [57], "links": [60 - 3 * 3]}[views]
  )
  assert task.best_by == (None if views == "sentences" else "ndcg_at_10")


def numbered_pages(folder, count):
  """Page n says w<n>, and links to the next. Two pages share each title."""
  pages = [
    {"id": n, "title": f"t{n // 2}", "text": f"w{n} " * 12, "links": [(n + 1) % count]}
    for n in range(count)
  ]
  pieces = [*SPECIAL_TOKENS, *THINGS, "a", "the", "of", "is", "so", "very"]
  pieces += [f"{letter}{n}" for letter in "tw" for n in range(count)]
  (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
  source = support.write_jsonl(folder / "pages.jsonl", pages)
  prepare([source], folder / "corpus", tokenizer=load_tokenizer(folder / "vocab.txt"))
  return str(folder / "corpus")


def first_words(task, steps):
  batches = (task.batch(step, np.arange(task.config.batch_size)) for step in steps)
  rows = np.concatenate([batch["ids"][batch["is_real"], :, 1] for batch in batches])
  return [tuple(task.tokenizer.pieces(row)) for row in rows]


@pytest.mark.parametrize("views", ["titles", "links"])
def test_a_corpus_read_in_parts_gives_the_same_rows_and_none_that_is_scored(views, tmp_path):
  data = {"data__path": numbered_pages(tmp_path, 400), "data__eval_path": None}
  whole, parted, again = (
    make_task(config_of(tmp_path, **data, data__views=views, data__rows_at_once=size))[0]
    for size in (0, 100, 100)
  )
  want = set(first_words(whole, range(math.ceil(whole.train_rows / 32))))
  steps = parted.train_rows // 32
  epochs = [first_words(parted, range(n * steps, (n + 1) * steps)) for n in range(3)]
  assert 300 < len(want) < 380 and set().union(*epochs) == want and epochs[0] != epochs[1]
  assert all(len(set(rows)) > 0.95 * len(want) and len(rows) < 1.1 * len(want) for rows in epochs)
  assert first_words(again, [2 * steps + 5]) == first_words(parted, [2 * steps + 5])


def test_a_start_reads_only_the_first_part_of_a_corpus(tmp_path, monkeypatch):
  config = config_of(tmp_path, data__path=numbered_pages(tmp_path, 400), data__views="titles")
  asked, texts = [], Corpus.texts
  monkeypatch.setattr(Corpus, "texts", lambda self, n: asked.extend(n) or texts(self, n))
  task = make_task(support.changed(config, data__rows_at_once=40))[0]
  assert task.fingerprints()["data.path"] == Corpus(config.data.path).fingerprint
  assert len(asked) == 40


def test_short_queries_get_short_rows_and_the_same_vectors(tmp_path):
  config = config_of(tmp_path, data__path=numbered_pages(tmp_path, 60), data__views="titles")
  task = configured(make_task(config)[0], {"model.dtype": "float32"})
  (params, frozen), batch = jax.jit(task.init)(jax.random.key(0)), task.batch(0, np.arange(4))

  def vectors():
    return jax.jit(lambda: task.forward(params, batch, Context(True, frozen, None, None)).outputs)()

  assert [length for _, length in task._rows.groups(batch["ids"].shape[-1])] == [8, 16]
  apart = vectors()
  task._rows.groups = lambda length: [(slice(0, 2), length)]
  np.testing.assert_allclose(apart[0], vectors()[0], atol=1e-5)


def test_real_nli_files_become_triplets(real_data):
  assert len(read_views(real_data / "tasks/nli/snli_triplets.csv.xz", Options())) == 6338
  made = read_views(real_data / "tasks/nli/snli_1.0_dev.head3000.jsonl.xz", Options())
  assert made[0].texts[1:] == (
    "Two woman are holding packages.",
    "The men are fighting outside a deli.",
  )
  assert 900 < len(made) < 1100


@pytest.mark.parametrize(
  "text, changes, words",
  [
    ("a b\nc d\n", {"task__hinge_weight": 10.0}, "no hard negatives"),
    ("a b\nc d\n", {"data__seq_len": 511}, "ends at 510 tokens after its 2 prompts"),
    (
      "a b\nc d\n",
      {"model__dropout": 0.0, "model__attention_dropout": 0.0},
      "two views are the same",
    ),
    ("sent1\tsent2\na b\tc d\ne f\t \n", {}, "line 3: a sentence is empty"),
    ("text\na b\n\u200b\n", {}, "line 3: a sentence has no token"),
    ("s1\ts2\tlabel\na b\tc d\t1\ne f\tg h\t0\n", {}, "its pairs may not all be alike"),
  ],
)
def test_mistakes_are_named(tmp_path, text, changes, words):
  (tmp_path / "data.txt").write_text(text)
  with pytest.raises(plmx.Error, match=words):
    make_task(config_of(tmp_path, data__path=str(tmp_path / "data.txt"), **changes))
