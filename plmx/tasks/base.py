"""The hooks through which the one trainer runs every task."""

import abc
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from plmx.charts import Plot
from plmx.config.defaults import Config
from plmx.config.flat import FrozenConfig
from plmx.data.random import RowRandom

Tree = Any  # Nested dictionaries of arrays.
Batch = Mapping[str, Any]  # Arrays whose first axis is the row.

_USUAL_TENSOR_AXES = {"query": 1, "key": 1, "value": 1, "up": 1, "output": 0, "down": 0}


def usual_tensor_axis(path: tuple[str, ...]) -> int | None:
  """For a plain tree of arrays, which has no modules to ask: by a Transformer's usual names."""
  return _USUAL_TENSOR_AXES.get(path[-2]) if len(path) > 1 and path[-1] == "kernel" else None


class Parameters(NamedTuple):
  trainable: Tree
  frozen: Tree = None  # These get no gradient or optimizer state, and are saved once.


class Context(NamedTuple):
  """What `forward` gets beside the trainable parameters and the batch."""

  training: bool
  frozen: Tree
  shared: Tree
  carry: Tree  # These rows' part of the carry. None in evaluation.


class Selection(NamedTuple):
  """The rows of large tables that a step uses, and its inputs for tables of only those rows."""

  # By the table's path, such as "encoder/table". They are distinct, but for padding past its end.
  rows: Mapping[str, Int[Array, "_"]]
  batch: Batch
  shared: Tree


@dataclasses.dataclass(frozen=True)
class Output:
  """What `forward` returns. Every array has one entry for each row.

  A loss or metric is a row's sum; the trainer divides by the `weights` of the whole global batch.
  The losses are added up and minimised.
  """

  losses: Mapping[str, Float[Array, "B"]] = dataclasses.field(default_factory=dict)
  metrics: Mapping[str, Float[Array, "B"]] = dataclasses.field(default_factory=dict)
  outputs: Tree = None  # For `couple` and `score`.
  carry: Tree = None  # What the same rows of the next step start from.


class Task(abc.ABC):
  """A model with its data and losses. Only `init`, `batch` and `forward` are required.

  Every hook is a pure function of its arguments and the config, which is what makes a run resume
  exactly and give the same losses on any number of devices. The constructor loads the data, raises
  `plmx.Error` for bad input, and may fill in settings that follow from the data. After that
  the config is frozen. In the hooks, it also has the machine's choice for each `auto` setting.
  """

  train_rows: int | None = None  # In one pass over the data.
  eval_rows: int = 0
  flops_per_row: float | None = None  # Forward and backward; gives the MFU.
  largest_step: int = 0  # If batches differ in shape, a step with the largest. It must fit.
  # The evaluation metric by which a run keeps its best weights: the highest, or the lowest of a
  # loss. None keeps the last.
  best_by: str | None = None
  base_model: str | None = None  # The hub's id of the model that its weights descend from.
  next_command: str | None = None  # What a finished run suggests. `{run}` stands for its folder.

  def __init__(self, config: Config) -> None:
    self.config = config

  # On the device, traced by JAX.

  @abc.abstractmethod
  def init(self, key: PRNGKeyArray) -> Parameters:
    """New parameters."""

  def init_carry(self) -> Tree:
    """State that each row of the global batch hands to the next step, with `batch_size` rows."""
    return None

  def weights(self, batch: Batch) -> Mapping[str, Float[Array, "B"]]:
    """Each row's share of the denominator of a loss or metric. One left out counts 1 a row."""
    return {}

  def select(self, batch: Batch, shared: Tree) -> Selection:
    """For a sparse update, from the global batch. `forward` and the optimizer see these rows."""
    return Selection({}, batch, shared)

  @abc.abstractmethod
  def forward(self, params: Tree, batch: Batch, context: Context) -> Output:
    """Runs the model on some rows, which must not depend on each other."""

  def couple(self, outputs: Tree) -> Mapping[str, Float[Array, ""]]:
    """Losses over the `outputs` of the whole global batch, such as a contrastive loss."""
    return {}

  # On the host, in NumPy.

  @abc.abstractmethod
  def batch(self, step: int, rows: Int[np.ndarray, "B"]) -> Batch:
    """These rows of the global batch of `step`, which counts from 0.

    If it holds `segment_ids`, their non-zero entries are what `tokens_per_second` counts.
    """

  def rows_in(self, step: int) -> int:
    """The size of that global batch. If it varies, `batch_size` is the largest."""
    return self.config.batch_size

  def shared(self, step: int) -> Tree:
    """Values that are the same for every row of a step."""
    return None

  def eval_shared(self) -> Tree:
    """The same for the evaluation rows."""
    return self.shared(0)

  def eval_batch(self, rows: Int[np.ndarray, "B"]) -> Batch:
    """These of the `eval_rows` evaluation rows, which are asked for in order.

    Batches may differ in shape, as long as the `outputs` of `forward` do not.
    """
    raise NotImplementedError(f"{type(self).__name__} sets eval_rows, so it needs eval_batch.")

  def score(self, outputs: Tree) -> Mapping[str, float]:
    """Metrics that are no weighted means, from the `outputs` of each evaluation row, in order."""
    return {}

  def plots(self, outputs: Tree) -> Sequence[Plot]:
    """Pictures of the same, for the report."""
    return ()

  def caution(self, outputs: Tree) -> str | None:
    """A sentence if the same show that the model is of no use, whatever its scores."""
    return None

  def for_test(self) -> "Task | None":
    """This task with its test rows as the evaluation rows. They are scored once, at the end."""
    return None

  def keys(self, step: int, rows: Int[np.ndarray, "B"]) -> UInt32[np.ndarray, "B"]:
    """A dropout key for each row, to be put in the batch."""
    return RowRandom.of(self.config.seed, step, rows).dropout_keys()

  # Around a run.

  def layer_depth(self, path: tuple[str, ...]) -> int:
    """How many layers lie above the parameter at `path`, for `optimizer.layer_decay`."""
    return 0

  def tensor_axis(self, path: tuple[str, ...]) -> int | None:
    """The axis of the matrix at `path` that `mesh.tensor` splits, if any."""
    return usual_tensor_axis(path)

  def choose_kernels(self) -> Mapping[str, Any]:
    """Values for the task's own `auto` settings, by dotted key. It may time them on the device."""
    return {}

  def pretrained(self, shapes: Parameters) -> Parameters:
    """The parts of the trees of `shapes` that a new run takes from elsewhere, as NumPy arrays.

    An array that is smaller than its shape fills the first rows and columns.
    """
    return Parameters({})

  def fingerprints(self) -> Mapping[str, str]:
    """Hashes of the data, by name. A run refuses to resume if one has changed."""
    return {}

  def keep_numbering(self, folder: Path) -> None:  # noqa: B027
    """Numbers the data's names as the run in `folder` did, if its weights go by those numbers."""

  def save_assets(self, folder: Path) -> None:  # noqa: B027
    """Writes what the model cannot be used without, such as its tokenizer, into the run folder."""

  def describe(self, batch: Batch) -> list[dict[str, Any]]:
    """Each row in a form that people can read, for `plmx inspect`."""
    rows = zip(*(np.asarray(column).tolist() for column in batch.values()), strict=True)
    return [dict(zip(batch, row, strict=True)) for row in rows]

  # Last, because the annotations above mean the classes themselves.
  Parameters = Parameters
  Output = Output
  Selection = Selection


def configured(task: Task, changes: Mapping[str, Any]) -> Task:
  """The same task and data under a frozen config that has these `changes`, by dotted key."""
  task = copy.copy(task)
  task.config = FrozenConfig(task.config, changes)
  return task
