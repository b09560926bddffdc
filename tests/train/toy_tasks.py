"""The smallest tasks that use each hook of `plmx.Task`."""

import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import plmx
from plmx.config import defaults
from plmx.tasks.objectives.masked import MaskedLM
from tests import support

INPUTS = np.random.default_rng(0).standard_normal((64, 3)).astype(np.float32)
TARGETS = INPUTS @ np.array([1, -2, 3], np.float32)
START = np.array([0.5, 0.1, -0.3], np.float32)
RATE, BATCH = 0.1, 16


def toy_config(task, **changes):
  """Plain gradient descent, which a test can repeat in a few lines."""
  plain = {
    "optimizer.name": "sgd",
    "optimizer.learning_rate": RATE,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "optimizer.weight_decay": 0.0,
    "optimizer.clip_norm": 0.0,
    "batch_size": BATCH,
    "steps": 4,
    "log_every": 1,
  }
  return support.changed(support.changed(defaults.training(task), **plain), **changes)


def rows_at(numbers):
  numbers = numbers % len(INPUTS)
  return {"x": INPUTS[numbers], "y": TARGETS[numbers], "number": numbers}


class Line(plmx.Task):
  def init(self, key):
    return self.Parameters({"w": jnp.asarray(START)})

  def batch(self, step, rows):
    return rows_at(step * BATCH + rows)

  def forward(self, params, batch, context):
    return self.Output({"error": (batch["x"] @ params["w"] - batch["y"]) ** 2})


class Weighted(Line):
  """Row n counts n % 5 times, so micro-batches have unequal weights."""

  def weights(self, batch):
    return {"error": batch["number"] % 5}

  def forward(self, params, batch, context):
    error = super().forward(params, batch, context).losses["error"]
    return self.Output({"error": error * (batch["number"] % 5)})


class FrozenAndShared(Line):
  def init(self, key):
    return self.Parameters({"w": jnp.asarray(START)}, frozen={"gain": jnp.full(3, 0.5)})

  def shared(self, step):
    return {"shift": np.float32(step)}

  def forward(self, params, batch, context):
    guess = batch["x"] @ (params["w"] * context.frozen["gain"]) + context.shared["shift"]
    return self.Output({"error": (guess - batch["y"]) ** 2})


class Remembering(Line):
  """Each row adds its own guess of the step before."""

  def init_carry(self):
    return jnp.zeros(BATCH)

  def forward(self, params, batch, context):
    guess = batch["x"] @ params["w"]
    return self.Output({"error": (guess + context.carry - batch["y"]) ** 2}, carry=guess)


class Contrastive(Line):
  """Every other row of the global batch is a negative."""

  def forward(self, params, batch, context):
    return self.Output(outputs={"a": batch["x"] * params["w"], "number": batch["number"]})

  def couple(self, outputs):
    logits, labels = outputs["a"] @ outputs["a"].T, outputs["number"] % BATCH
    return {"contrast": optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()}


class Scored(Line):
  eval_rows = 37  # No multiple of any batch.

  def eval_batch(self, rows):
    return rows_at(rows)

  def forward(self, params, batch, context):
    losses = super().forward(params, batch, context).losses
    return self.Output(losses, {"number": batch["number"]}, outputs=batch["number"])

  def score(self, outputs):
    return {"in_order": np.array_equal(outputs, np.arange(37))}


class Overflowing(Line):
  """The third step's gradient is infinite."""

  def shared(self, step):
    return np.float32(np.inf if step == 2 else 1)

  def forward(self, params, batch, context):
    params = jax.tree.map(lambda w: w * context.shared, params)
    return super().forward(params, batch, context)


class Averaging(Line):
  def forward(self, params, batch, context):
    return self.Output({"error": super().forward(params, batch, context).losses["error"].mean()})


class Stalling(MaskedLM):
  """Waits to be killed, a few steps after the tenth, if PLMX_TEST_STALL is set."""

  def batch(self, step, rows):
    if step == 13 and os.environ.get("PLMX_TEST_STALL"):
      time.sleep(300)
    return super().batch(step, rows)


class Troubled(Line):
  """On process 1, at the sixth batch, does what PLMX_TEST_TROUBLE says."""

  def batch(self, step, rows):
    if step == 5 and jax.process_index() == 1:
      trouble = os.environ["PLMX_TEST_TROUBLE"]
      time.sleep(300) if trouble == "stuck" else os.kill(os.getpid(), getattr(signal, trouble))
    return super().batch(step, rows)
