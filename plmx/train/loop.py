"""The training loop: when to log, evaluate, save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plmx import files, log
from plmx.errors import Error
from plmx.tasks.base import Tree
from plmx.train import run_folder
from plmx.train.best import Best
from plmx.train.checkpoints import Checkpoints
from plmx.train.history import History
from plmx.train.progress import Progress
from plmx.train.report import write_report
from plmx.train.stepping import new_pace, run_steps
from plmx.train.trainer import Trainer

_MOST_SKIPPED_IN_A_ROW = 30  # More than float16 needs to bring its loss scale down to 1.
_SECONDS_BETWEEN_REPORTS = 120


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
  """Holds back a first Ctrl-C or SIGTERM until the block has ended. A second acts at once."""
  received: list[int] = []
  is_main = threading.current_thread() is threading.main_thread()
  previous: dict[Any, Any] = {
    number: signal.getsignal(number)
    for number in (signal.SIGINT, signal.SIGTERM)
    if is_main and signal.getsignal(number) != signal.SIG_IGN
  }

  def restore() -> None:
    for number, handler in previous.items():
      signal.signal(number, handler)

  def note(number: int, _: Any) -> None:
    received.append(number)
    restore()

  for number in previous:
    signal.signal(number, note)
  try:
    yield received
  finally:
    restore()
  if received:
    signal.raise_signal(received[0])


def _is_due(step: int, interval: int) -> bool:
  return interval > 0 and step % interval == 0


def _final_scores(
  trainer: Trainer, best: Best, params: Tree, frozen: Tree, scores: dict[str, float]
) -> dict[str, Any]:
  """Those of the weights that the run hands on, which alone meet the test rows."""
  if not (kept := best.kept()):
    return scores | trainer.test(params, frozen)
  log.info(f"The run's model is that of step {kept['best_step']}, the best by {best.metric}.")
  if trainer.task.for_test() is None:
    return kept
  return kept | trainer.test(best.restore(trainer.state_shapes.params), frozen)


def train(trainer: Trainer, workdir: Path, first: int, last: int) -> None:
  """Trains from the checkpoint of step `first`, or from new weights if that is 0, to `last`."""
  config = trainer.config
  with contextlib.ExitStack() as stack:

    def closing(resource: Any) -> Any:
      stack.callback(resource.close)
      return resource

    checkpoints = Checkpoints(workdir, config.keep_checkpoints)
    if first:
      state, frozen = checkpoints.restore(first, trainer.state_shapes, trainer.frozen_shapes)
    else:
      state, frozen = trainer.init()
    best, pace = Best(workdir, trainer.task.best_by), new_pace(trainer)
    signals = stack.enter_context(_deferred_signals())
    closing(checkpoints)
    history, progress = closing(History(workdir, first)), closing(Progress(first, last))
    if trainer.starts_pretrained and (scores := trainer.evaluate(state.params, frozen)):
      progress.show_evaluation(0, scores)
      history.write(0, scores)
    saved_at = reported_at = time.monotonic()

    def is_evaluated(step: int) -> bool:
      return step == config.steps or _is_due(step, config.eval_every)

    def is_logged(step: int) -> bool:
      return is_evaluated(step) or step == 1 or _is_due(step, config.log_every)

    def is_saved(step: int) -> bool:
      overdue = 0 < config.checkpoint_minutes * 60 <= time.monotonic() - saved_at
      return bool(signals) or overdue or _is_due(step, config.checkpoint_every)

    def pauses(step: int) -> bool:
      return step == first + 1 or is_logged(step) or is_saved(step)

    for done in closing(run_steps(trainer, state, frozen, first, last, pauses)):
      step, metrics = done.step, done.metrics
      if metrics.pop("skipped_in_a_row") >= _MOST_SKIPPED_IN_A_ROW:
        raise Error(
          f"The loss or gradient was not finite in the {_MOST_SKIPPED_IN_A_ROW} steps up to step "
          f"{step}, so none was applied. Lower optimizer.learning_rate, or set model.dtype=float32."
        )
      evaluates, logs = is_evaluated(step), is_logged(step)
      pace.add(done.tokens, done.seconds, done.waiting)
      progress.show(step, metrics["loss"], pace, logs)
      if done.state is None:
        continue

      scores = {}
      if evaluates or step == last:
        scores = trainer.evaluate(done.state.params, frozen)
        progress.show_evaluation(step, scores)
        if evaluates:
          best.offer(step, done.state.params, scores)
        ends = step == config.steps
        result = _final_scores(trainer, best, done.state.params, frozen, scores) if ends else scores
        files.write_json(workdir / run_folder.RESULT, {"step": step, **result})
      if logs:
        # The scores at `stop_at_step` stay out, so that the history equals an unbroken run's.
        rate = trainer.learning_rate(max(step - 1 - int(metrics["skipped_steps"]), 0))
        history.write(
          step, metrics | {"learning_rate": rate} | pace.rates() | (scores if evaluates else {})
        )
        pace = pace.restarted()

      stops = step == last or bool(signals)
      if stops or is_saved(step):
        checkpoints.save(step, done.state, frozen)
        saved_at = time.monotonic()
      if stops or (logs and time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS):
        write_report(workdir, trainer.plots)
        reported_at = time.monotonic()
      if stops:
        break
    if step < config.steps:
      log.info(
        f"Stopped and saved at step {step} of {config.steps}. Run again to go on from there."
      )
