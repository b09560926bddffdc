"""What a kind of fine-tuning defines. Training, `plmx evaluate` and `plmx predict` all use it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Bool, Float

from plmx import log
from plmx.config.defaults import Config
from plmx.data.layout import Layout
from plmx.data.review import Line, Review, text_lines
from plmx.data.tables.records import Options, Table, listed
from plmx.data.task_files import releases, texts
from plmx.data.task_files.labels import LabelIds, collect, label_name
from plmx.data.task_files.texts import Texts
from plmx.data.task_rows import TaskRows, tokenize, truncated_lengths
from plmx.data.tokenizers import Tokenizer
from plmx.errors import Error
from plmx.files import PathLike
from plmx.models.heads import TRAINED_HERE, Head, HeadedModel, Outputs
from plmx.models.layers import RowKeys
from plmx.tasks import teacher
from plmx.tasks.base import Batch, Tree
from plmx.tasks.text import tokens_of

Prediction = dict[str, Any]


class Kind(abc.ABC):
  """A head with its tokenizer. It holds no data, so a saved model is enough to make one.

  A new kind is a subclass, with an entry in plmx/tasks/kinds.py.
  """

  name: ClassVar[str]
  head_kinds: ClassVar[tuple[str, ...]]
  # Those that can choose the best checkpoint. The first is the default.
  metrics: ClassVar[tuple[str, ...]]
  # The settings that travel with the model as its head's options, with their values for a model
  # from elsewhere. An option is named as its key is after the dot.
  saved_options: ClassVar[Mapping[str, Any]] = {}
  usual_length: ClassVar[int] = 512  # For a model from elsewhere.
  training_length: ClassVar[int] = 256  # For a new head.

  def __init__(self, tokenizer: Tokenizer, head: Head) -> None:
    self.tokenizer, self.head, self.length = tokenizer, head, head.options["seq_len"]
    self.options = {key.partition(".")[2]: value for key, value in self.saved_options.items()}
    self.options |= head.options
    self.label_ids = LabelIds(head.labels, by_number=not head.options.get(TRAINED_HERE))

  # From files to a head.

  @classmethod
  @abc.abstractmethod
  def examples(cls, table: Table, options: Options) -> list[Any]:
    """The `Example` of each record."""

  @classmethod
  def read(cls, path: PathLike, options: Options) -> list[Any]:
    return cls.examples(releases.read_table(path, options), options)

  @classmethod
  def like(cls, trained: Sequence[Any], options: Options) -> Options:
    """The options that read a dev or test file as these training examples were read."""
    return options

  @classmethod
  @abc.abstractmethod
  def sample(cls) -> list[dict[str, Any]]:
    """Records to train on when there is no data.path."""

  @classmethod
  @abc.abstractmethod
  def new_head(cls, config: Config, examples: Sequence[Any], tokenizer: Tokenizer) -> Head:
    """For these training examples. The `saved_options` options are added to it."""

  @classmethod  # noqa: B027
  def inherit(cls, config: Config, before: Head) -> None:
    """Fills in unset keys from the head that the run starts from, ahead of `new_head`."""

  @classmethod
  def measure(
    cls, config: Config, trained: Sequence[Any], tokenizer: Tokenizer, before: Head
  ) -> dict[str, Any]:
    """The options that go by the start's head or by the targets. No scored example has a say."""
    return {}

  @classmethod
  def extended(cls, config: Config, tokenizer: Tokenizer) -> Tokenizer:
    """With any tokens that the kind's rows need."""
    return tokenizer

  def prepare(self, config: Config, examples: list[Any], training: bool) -> list[Any]:
    """Changes one split of a run before it is encoded."""
    return examples

  # From examples to rows, in NumPy.

  @abc.abstractmethod
  def encode(self, examples: Sequence[Any]) -> TaskRows:
    """Unlabelled examples get rows too, with any targets."""

  def room(self, layout: Layout, segments: int) -> int:
    """The tokens of a row that are left for text."""
    if (room := self.length - layout.num_special) < 2 * segments:
      raise Error(f"data.seq_len is {self.length}, which leaves no room for text. Raise it.")
    return room

  def warn_of_cuts(self, examples: Sequence[Any], is_cut: Bool[np.ndarray, "N"]) -> None:
    if is_cut.any():
      log.warn(
        f"{is_cut.sum():,} of {len(examples):,} examples are cut to fit {self.length} tokens "
        f"(data.seq_len); the first is {examples[int(is_cut.argmax())].place}."
      )

  def class_weights(self, setting: str, trained: TaskRows) -> Float[np.ndarray, "C"]:
    """What `task.class_weights` stands for. In training, `loss` finds them in its batch."""
    raise Error(f"task.class_weights is set, but {self.name} has no classes. Unset it.")

  # On the device.

  def apply(self, module: HeadedModel, params: Tree, batch: Batch, keys: RowKeys) -> Outputs:
    result: Any = module.apply({"params": params}, tokens_of(batch), batch["class_positions"], keys)
    return result

  @abc.abstractmethod
  def loss(self, outputs: Outputs, batch: Batch) -> Float[Array, "B"]:
    """Each row's sum."""

  def divergence(
    self, outputs: Outputs, taught: Outputs, batch: Batch, temperature: float
  ) -> Float[Array, "B"]:
    """The same for a teacher's outputs in place of the targets. It is 0 where the two agree."""
    return teacher.divergence(outputs["logits"], taught["logits"], temperature)

  def weight(self, batch: Batch) -> Float[Array | np.ndarray, "B"]:
    """How many terms each of those sums has. It is also asked on the host."""
    return np.ones(len(batch["ids"]), np.float32)

  def postprocess(self, outputs: Outputs, batch: Batch) -> Tree:
    """What `predict` needs of each row, in shapes that do not depend on the batch's length."""
    return outputs["logits"]

  # From each row's reduced outputs, in NumPy.

  @abc.abstractmethod
  def predict(self, examples: Sequence[Any], rows: TaskRows, reduced: Tree) -> list[Prediction]:
    """A JSON object for each example."""

  @abc.abstractmethod
  def score(self, examples: Sequence[Any], rows: TaskRows, reduced: Tree) -> dict[str, float]:
    """The metrics, as fractions."""

  @abc.abstractmethod
  def review(self, examples: Sequence[Any], rows: TaskRows, reduced: Tree) -> Review:
    """The worst mistakes and, if the task has labels, which were taken for which."""

  @abc.abstractmethod
  def gold(self, example: Any) -> Any:
    """A labelled example's right answer, in the form that its prediction has."""

  @abc.abstractmethod
  def target(self, row: Batch) -> dict[str, Any]:
    """What one row is trained to give, for `plmx inspect`."""


def choose_labels(config: Config, names: Sequence[str], least: int) -> tuple[str, ...]:
  """`data.labels`, or else those among the training examples' `names`."""
  given = [label_name(label, "data.labels") for label in config.data.labels or ()]
  labels, source = tuple(given) or collect(names), "data.labels" if given else config.data.path
  if len(set(labels)) < len(labels):
    raise Error(f"data.labels repeats a label: {listed(labels)}. Give each once.")
  if len(labels) < least:
    raise Error(
      f"{source} has only the label(s) {listed(labels) or '(none)'}, so there is nothing to learn. "
      "Check the data, and data.label_column."
    )
  return labels


class SequenceKind(Kind):
  head_kinds = ("sequence",)
  read_labelled: ClassVar[Callable[..., list[Texts]]]  # Of a table and its options.

  @classmethod
  def examples(cls, table: Table, options: Options) -> list[Texts]:
    return (cls.read_labelled if options.labelled else texts.read_unlabelled)(table, options)

  @classmethod
  def like(cls, trained: Sequence[Texts], options: Options) -> Options:
    return dataclasses.replace(
      options,
      labels=options.labels or list({str(example.label) for example in trained}),
      num_texts=len(trained[0].texts),
      usual_text_columns=trained[0].text_columns,
      usual_label_column=trained[0].label_column,
    )

  @classmethod
  @abc.abstractmethod
  def labels(cls, config: Config, examples: Sequence[Texts]) -> tuple[str, ...]:
    """The names of the head's outputs."""

  @classmethod
  def new_head(cls, config: Config, examples: Sequence[Texts], tokenizer: Tokenizer) -> Head:
    options = {
      "num_texts": len(examples[0].texts),
      "text_columns": list(examples[0].text_columns),
      "label_column": examples[0].label_column,
      "summary_dropout": config.model.summary_dropout,
    }
    return Head("sequence", cls.labels(config, examples), cls.name, options)

  @abc.abstractmethod
  def targets(self, examples: Sequence[Texts]) -> np.ndarray:
    """Of labelled examples."""

  def shown(self, example: Any) -> list[Line]:
    """An example's input, for a report."""
    return text_lines(example.texts)

  def encode(self, examples: Sequence[Texts]) -> TaskRows:
    count = len(examples[0].texts)
    layout = self.tokenizer.layout(count)
    pieces = tokenize(self.tokenizer, [text for example in examples for text in example.texts])
    starts, lengths = pieces.starts.reshape(-1, count), (pieces.stops - pieces.starts)
    kept = truncated_lengths(lengths.reshape(-1, count), self.room(layout, count))
    is_cut = (kept < lengths.reshape(-1, count)).any(1)
    self.warn_of_cuts(examples, is_cut)
    targets = {} if examples[0].label is None else {"targets": self.targets(examples)}
    spans = self.tokenizer.kept_ranges(starts, pieces.stops.reshape(-1, count), kept)
    return TaskRows(layout, pieces, spans, np.arange(len(examples)), targets)
