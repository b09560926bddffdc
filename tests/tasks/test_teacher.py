"""Distillation's losses, from the teacher's and the student's own predictions."""

import jax
import numpy as np
import pytest
import scipy.special

import plmx
from plmx.checkpoints.label_layer import LABEL_LAYER
from plmx.checkpoints.saved_model import TEACHER
from plmx.interop import signature
from plmx.interop.export import export
from plmx.models.heads import Head
from plmx.tasks.base import Context, configured
from plmx.tasks.teacher import divergence
from plmx.train.trainer import make_task
from tests import support
from tests.interop import toys as models
from tests.tasks.finetuning import toys

SIZES = {"num_layers": 1, "hidden_size": 16, "mlp_size": 16, "num_heads": 2}


def task_of(config):
  return configured(make_task(config)[0], {"model.dtype": "float32"})


def saved_teacher(task, folder, head=None):
  tokenizer = task.tokenizer
  model = models.model(head or task.head, None, tokenizer, vocab_size=tokenizer.vocab_size, **SIZES)
  export(model, "orbax", folder)
  return model


def teacher_loss(task, params):
  batch, context = task.batch(0, np.arange(8)), Context(True, task.teacher.frozen(), None, None)
  return jax.jit(lambda: task.forward(params, batch, context).losses["teacher_loss"])(), batch


def test_the_divergence_is_pytorchs():
  torch = support.need("torch")
  ours, theirs = 3 * np.random.default_rng(0).standard_normal((2, 4, 7), np.float32)
  logs = (torch.tensor(x / 2).log_softmax(-1) for x in (ours, theirs))
  want = 4 * torch.nn.functional.kl_div(*logs, reduction="none", log_target=True).sum(-1)
  np.testing.assert_allclose(divergence(ours, theirs, 2.0), want, rtol=1e-5)


@pytest.mark.parametrize("kind", ["classify", "regress", "multilabel", "tag", "span", "choice"])
def test_the_loss_is_0_only_for_a_student_that_equals_its_teacher(kind, tmp_path):
  """The teacher has its labels in another order."""
  config = toys.config(kind, tmp_path, model__max_positions=32)
  plain = task_of(config)
  options = {name: value for name, value in plain.head.options.items() if name != "scale"}
  head = Head(plain.head.kind, plain.head.labels[::-1], plain.head.task, options)
  params = saved_teacher(plain, tmp_path / "teacher", head).params
  task = task_of(support.changed(config, task__teacher=str(tmp_path / "teacher")))
  if head.labels:
    mean, deviation = task.head.options.get("scale", (0, 1))
    layer = {name: x[..., ::-1] / deviation for name, x in params[LABEL_LAYER].items()}
    params = params | {LABEL_LAYER: layer | {"bias": layer["bias"] - mean / deviation}}
  assert teacher_loss(task, params)[0] == pytest.approx(0, abs=2e-6)
  assert teacher_loss(task, jax.tree.map(lambda x: 2 * x, params))[0].sum() > 1e-3


def test_in_pretraining_it_is_the_divergence_at_the_masks(toy_corpus, tmp_path):
  off = {"model.dropout": 0.0, "model.attention_dropout": 0.0, "data.pairs": "none"}
  config = support.small_config(toy_corpus, "bert_tiny", model__mlp_size=16, **off)
  config.model.max_positions = 32
  teacher = saved_teacher(task_of(config), tmp_path / "teacher")
  task = task_of(support.changed(config, task__teacher=str(tmp_path / "teacher")))
  student = teacher.with_params(jax.tree.map(lambda x: 0.5 * x, teacher.params))
  got, batch = teacher_loss(task, student.params)
  assert task.teacher.frozen().keys() == {TEACHER}

  def chances(model):
    inputs = signature.ModelInputs(batch["ids"], batch["segment_ids"], batch["type_ids"])
    logits = np.asarray(signature.compiled(model)(inputs)["logits"], float)
    at_masks = np.take_along_axis(logits, batch["target_positions"][..., None], 1)
    return scipy.special.softmax(at_masks / 2, -1)

  want = 4 * scipy.special.rel_entr(chances(teacher), chances(student)).sum(-1)
  np.testing.assert_allclose(got, want.sum(1, where=batch["is_target"]), rtol=1e-4)


def test_a_teacher_that_does_not_fit_is_refused(tmp_path):
  config = toys.config("classify", tmp_path)
  saved_teacher(task_of(config), tmp_path / "labels", Head("sequence", ("red", "blue"), "classify"))
  export(models.model(Head("sequence", toys.COLOURS, "classify")), "orbax", tmp_path / "other")
  with pytest.raises(plmx.Error, match="does not fit this sequence head"):
    task_of(support.changed(config, task__teacher=str(tmp_path / "labels")))
  with pytest.raises(plmx.Error, match="whose vocabulary is not that of"):
    changes = {"task.teacher": str(tmp_path / "other"), "data.tokenizer": str(tmp_path / "labels")}
    task_of(support.changed(config, **changes))
