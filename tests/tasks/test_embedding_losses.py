"""Each loss of an embedder beside sentence-transformers', and from a file to a batch."""

import jax
import numpy as np
import pytest

import plmx
from plmx.tasks.base import Context, configured
from plmx.train.step import Microbatches, gradients
from plmx.train.trainer import make_task
from tests import support
from tests.tasks.test_contrastive import THINGS, config_of

RNG = np.random.default_rng(0)
TEXTS = [f"{a} {b} {c}" for a in THINGS for b in THINGS for c in THINGS]
MINED = [
  {"query": TEXTS[n], "pos": [TEXTS[n + 50]], "neg": TEXTS[100 + 3 * n :][: n % 4]}
  for n in range(40)
]
for record in MINED:
  record |= {"pos_scores": [3.0], "neg_scores": RNG.normal(size=len(record["neg"])).tolist()}
SCORED = [{"text_a": TEXTS[n], "text_b": TEXTS[n + 50], "score": n % 5} for n in range(40)]


def task_of(folder, records, **changes):
  path = support.write_jsonl(folder / "data.jsonl", records)
  settings = {"data.path": str(path), "data.eval_path": None, "batch_size": 8, **changes}
  settings["model.num_layers"] = 1
  task = make_task(config_of(folder, "simcse", **settings))[0]
  return configured(task, {"model.dtype": "float32"})


def theirs(name, vectors, scores, widths, **options):
  """The loss and its gradient, from a model that gives these vectors."""
  torch = support.need("torch")
  losses = support.need("sentence_transformers").sentence_transformer.losses

  class Given(torch.nn.Module):
    def forward(self, features):
      return dict(features)

    def get_embedding_dimension(self):
      return vectors.shape[-1]

    _get_untruncated_embedding_dimension = get_embedding_dimension

  model, given = Given(), torch.tensor(vectors, requires_grad=True)
  loss = getattr(losses, name)(model, **options)
  if widths:
    loss = losses.MatryoshkaLoss(model, loss, [vectors.shape[-1], *widths])
  value = loss([{"sentence_embedding": x} for x in given.unbind(1)], torch.tensor(scores))
  value.backward()
  return value.item(), given.grad.numpy()


def cosines_times_20(a, b):
  return 20 * support.need("torch").cosine_similarity(a, b)


@pytest.mark.parametrize("widths", [None, (4, 8)])
@pytest.mark.parametrize(
  "ours, name, records, options",
  [
    ("contrastive_loss", "MultipleNegativesRankingLoss", MINED, {}),
    ("ranking_loss", "CoSENTLoss", SCORED, {}),
    ("teacher_loss", "DistillKLDivLoss", MINED, {"similarity_fct": cosines_times_20}),
  ],
)
def test_a_loss_equals_that_of_sentence_transformers(
  ours, name, records, options, widths, tmp_path
):
  task = task_of(tmp_path, records, task__matryoshka=widths)
  views = 2 if records is SCORED else 4
  vectors = RNG.standard_normal((8, views, 16), np.float32)
  scores = RNG.integers(4, size=8 if records is SCORED else (8, 3)).astype(np.float32)
  texts = np.arange(8 * views, dtype=np.uint32).reshape(8, views)
  rows = {"texts": texts, "is_real": np.ones(8, bool), "scores": scores}
  value, gradient = jax.jit(jax.value_and_grad(lambda x: task.couple((x, rows))[ours]))(vectors)
  want, want_gradient = theirs(name, vectors, scores, widths, **options)
  assert value == pytest.approx(want, rel=1e-5)
  np.testing.assert_allclose(gradient, want_gradient, atol=1e-5)


def test_the_filling_of_a_row_with_few_negatives_changes_no_loss(tmp_path):
  task, vectors = task_of(tmp_path, MINED), RNG.standard_normal((8, 4, 16), np.float32)
  texts = np.arange(32, dtype=np.uint32).reshape(8, 4)
  texts[:, 3] = texts[:, 1]
  rows = {"texts": texts, "is_real": np.ones(8, bool), "scores": np.float32(RNG.random((8, 3)))}
  fewer = rows | {"texts": texts[:, :3], "scores": rows["scores"][:, :2]}
  both = task.couple((vectors, rows)), task.couple((vectors[:, :3], fewer))
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), *both)


def test_each_row_has_its_own_negatives_scores_and_prefixes(tmp_path):
  task = task_of(tmp_path, MINED, task__query_prompt="cat ", task__document_prompt="dog ")
  by_query = {f"[CLS] cat {record['query']} [SEP]": record for record in MINED}
  for row in task.describe(task.batch(0, np.arange(8))):
    record, scores = by_query[row.pop("anchor")], row.pop("scores")
    assert list(row.values()) == [f"[CLS] dog {x} [SEP]" for x in record["pos"] + record["neg"]]
    assert scores[: len(row)] == pytest.approx(record["pos_scores"] + record["neg_scores"])
  assert task.pooling.search_prompts == ("cat ", "dog ")


@pytest.mark.parametrize("records", [MINED, SCORED])
def test_accumulation_changes_no_gradient(records, tmp_path):
  task = task_of(tmp_path, records, task__matryoshka=(4,), model__attention_dropout=0.0)
  params, batch = jax.jit(task.init)(jax.random.key(0)).trainable, task.batch(0, np.arange(8))
  context = Context(True, None, None, None)
  whole, parts = (
    jax.jit(lambda n=n: gradients(task, Microbatches(n, 1), params, batch, context)[:2])()
    for n in (1, 4)
  )
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), whole, parts)


@pytest.mark.parametrize(
  "records, changes, words",
  [
    ([MINED[1] | {"neg_scores": []}], {}, "line 1: it has 2 passages, but not a score for each"),
    ([*MINED, {"query": "a", "pos": ["b"], "neg": []}], {}, "line 41: only some rows"),
    (MINED, {"task.matryoshka": (17,)}, "whole numbers from 1 to 16"),
  ],
)
def test_what_cannot_be_learned_is_refused(records, changes, words, tmp_path):
  with pytest.raises(plmx.Error, match=words):
    task_of(tmp_path, records, **changes)
