"""`plmx.run` and the training loop: when to log, evaluate, save and stop."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from plmx import files, hosts, log
from plmx.checkpoints import layout, run_record
from plmx.checkpoints.run_folder import BestCheckpoint, Checkpoints, RunFolder
from plmx.config.defaults import Config
from plmx.config.flat import to_plain
from plmx.tasks.base import Task, Tree, configured
from plmx.train import faults, hardware, init_params, longer, memory, resume, trackers
from plmx.train.faults import Activity, Watchdog
from plmx.train.history import Interval
from plmx.train.metric_writers import MetricWriter, Profiler
from plmx.train.progress import Progress, Throughput, announce, conclude
from plmx.train.step import Scalars, State
from plmx.train.trainer import Evaluation, StepInputs, Trainer


def run(
  config: Config, workdir: files.PathLike, callbacks: Sequence[trackers.Callback] = ()
) -> dict[str, Any]:
  """Runs `config` in `workdir` and returns the last evaluation. `config` is left as it is.

  Each of the `callbacks` gets the step and the metrics of every line of metrics.jsonl.
  """
  hardware.keep_freed_memory()
  folder = RunFolder(workdir)
  task, mesh = resume.open_task(config, folder)
  trackers.require(task.config.tracker)
  if jax.process_count() > 1:
    hosts.require_same(resume.identity(task))
  with folder.claimed(), Watchdog(task.config.stall_minutes) as watchdog:
    devices = hardware.describe_devices(mesh)
    task = configured(task, hosts.on_leader(lambda: resume.check_resume(folder, task, devices)))
    end = hosts.on_leader(lambda: resume.last_step(folder, task))
    first = hosts.on_leader(lambda: resume.first_step(folder, task.config, end))
    last = min(task.config.stop_at_step or end, end)
    if first >= task.config.steps:
      log.info(f"{folder} has already finished its {end} steps.")
    elif first >= end:
      log.info(f"{folder} has stopped early at step {end}. Raise or unset early_stopping to go on.")
    elif first >= last:
      log.info(f"{folder} is already at step {first}. Raise or remove stop_at_step to go on.")
    else:
      trainer = Trainer(task, mesh)
      if first:
        start = _resume(trainer, folder, first, watchdog)
      else:
        start = _begin(trainer, folder, watchdog)
      _train(start, folder, first, last, callbacks, watchdog)
    result = folder.local / layout.RESULT
    return hosts.on_leader(lambda: files.read_json(result) if result.exists() else {"step": first})


class _Start(NamedTuple):
  trainer: Trainer  # Fitted to the devices' memory.
  state: State
  frozen: Tree
  is_pretrained: bool = False  # Then step 0 is worth scoring.
  has_old_scores: bool = False  # The stored best may have been scored on other data or otherwise.


def _write_record(
  folder: RunFolder, trainer: Trainer, pretrained: str | None, version: int
) -> None:
  task, devices = trainer.task, hardware.describe_devices(trainer.mesh)
  hashes = resume.fingerprints(task) | ({run_record.PRETRAINED: pretrained} if pretrained else {})
  about = {
    "parameters": trainer.num_parameters,
    "train_rows": task.train_rows and int(task.train_rows),
    "base_model": task.base_model,
  }
  settings = to_plain(task.config)
  record = run_record.RunRecord(settings, devices, hashes, task.best_by, version, about=about)
  run_record.write(folder.local, record)
  with files.writing(folder.local):
    task.save_assets(folder.local)
  folder.push()


def _fit(
  trainer: Trainer, watchdog: Watchdog, meanwhile: Callable[[], object] = lambda: None
) -> Trainer:
  def as_xla_starts() -> None:
    watchdog.note(Activity.FITTING)  # Each size that is tried gets the whole of stall_minutes.
    meanwhile()

  trainer = memory.fit(trainer, meanwhile=as_xla_starts)
  watchdog.execution = trainer.execution
  watchdog.note(Activity.INITIALIZING)
  return trainer


def _begin(trainer: Trainer, folder: RunFolder, watchdog: Watchdog) -> _Start:
  pretrained = trainer.read_pretrained()
  with ThreadPoolExecutor(1) as pool:
    compile_init = functools.cache(functools.partial(pool.submit, trainer.compile_init, pretrained))
    trainer = _fit(trainer, watchdog, meanwhile=compile_init)
    init = compile_init().result()

  def write_record() -> None:
    _write_record(folder, trainer, init_params.fingerprint(pretrained), layout.FORMAT_VERSION)
    Checkpoints(folder).mark_unsaved()

  hosts.on_leader(write_record)
  announce(trainer)
  return _Start(trainer, *init(), is_pretrained=bool(pretrained))


def _resume(trainer: Trainer, folder: RunFolder, step: int, watchdog: Watchdog) -> _Start:
  log.info(f"Resuming {folder} from step {step}.")
  trainer = _fit(trainer, watchdog)

  def update_record() -> int:
    before = run_record.read(folder.local)
    assert before
    _write_record(folder, trainer, before.fingerprints.get(run_record.PRETRAINED), before.version)
    return before.version

  version = hosts.on_leader(update_record)
  announce(trainer)
  state, frozen = Checkpoints(folder).restore(step, trainer.state_shapes, trainer.frozen_shapes)
  return _Start(trainer, state, frozen, has_old_scores=version == 1)


class _Due(NamedTuple):
  evaluation: bool
  logging: bool
  checkpoint: bool


def _due(config: Config, step: int) -> _Due:
  """What the config asks for after `step`. Where a run stops or resumes does not change it."""

  def every(interval: int) -> bool:
    return interval > 0 and step % interval == 0

  evaluation = step == config.steps or every(config.eval_every)
  logging = evaluation or step == 1 or every(config.log_every)
  checkpoint = every(config.checkpoint_every) or every(config.keep_every)
  return _Due(evaluation, logging, checkpoint or step == longer.branch_step(config))


def _final_scores(
  trainer: Trainer,
  best: BestCheckpoint,
  step: int,
  params: Tree,
  frozen: Tree,
  evaluation: Evaluation,
  watchdog: Watchdog,
) -> dict[str, Any]:
  """Those of the weights that the run hands on, which alone meet the test rows."""
  task = trainer.task
  has_caution = type(task).caution is not Task.caution
  if best.kept and best.kept["best_step"] != step and (has_caution or task.for_test()):
    params = best.restore(trainer.state_shapes.params)
    if has_caution:
      evaluation = trainer.evaluate(params, frozen, watchdog)
  scores: dict[str, Any] = (best.kept or evaluation.scores) | trainer.test(params, frozen, watchdog)
  if evaluation.scores and (caution := task.caution(evaluation.outputs)):
    scores["warning"] = caution
  return scores


def _train(
  start: _Start,
  folder: RunFolder,
  first: int,
  last: int,
  callbacks: Sequence[trackers.Callback],
  watchdog: Watchdog,
) -> None:
  """Takes the state from `first` steps done to `last`, or until a signal comes."""
  trainer, state, frozen, config = start.trainer, start.state, start.frozen, start.trainer.config
  checkpoints, evaluation = Checkpoints(folder), Evaluation({})

  def clock() -> float:
    return time.perf_counter() - trainer.compile_seconds

  def has_stalled(step: int) -> bool:
    return hosts.on_leader(lambda: resume.has_stalled(folder, trainer.task, step))

  with contextlib.ExitStack() as stack:
    best = BestCheckpoint(folder, trainer.task.best_by)
    if start.has_old_scores and best.kept:
      shapes = trainer.state_shapes.params
      best.kept |= trainer.evaluate(best.restore(shapes), frozen, watchdog).scores
    signals = stack.enter_context(faults.deferred_signals())
    interruptions = faults.Interruptions(signals, config.checkpoint_minutes)
    if jax.process_count() == 1:  # After a fault among several, a save could wait for the dead.
      stack.callback(checkpoints.close)
    tracker = hosts.on_each(lambda: stack.enter_context(trackers.tracking(config, folder)))
    writer = MetricWriter(folder, first, [tracker, *callbacks])
    progress = Progress(first, last, trainer.peak_step_seconds)
    stack.callback(progress.close)
    profiler = Profiler(folder, first + 1, config.profile_steps)
    stack.callback(profiler.close)

    if start.is_pretrained:
      evaluation = trainer.evaluate(state.params, frozen, watchdog)
    if evaluation.scores:
      progress.show_evaluation(0, evaluation.scores, best.metric)
      writer.write_scalars(0, evaluation.scores, evaluation.plots)
      best.offer(0, state.params, evaluation.scores)

    unlogged = hosts.on_leader(lambda: checkpoints.unlogged(first) if first else "")
    interval, result = Interval(unlogged), None
    batches = stack.enter_context(contextlib.closing(trainer.prefetch(range(first, last))))
    throughput = Throughput(config.batch_size, trainer.peak_step_seconds)
    queued: collections.deque[tuple[int, Scalars, StepInputs, float]] = collections.deque()
    timed_until = clock()
    for step in range(first + 1, last + 1):
      watchdog.note(Activity.LOADING, step)
      asked_at = clock()
      inputs = next(batches)
      waiting = clock() - asked_at
      watchdog.note(Activity.COMPILING, step)
      trainer.compiled_step(inputs)  # Only new shapes take time.
      watchdog.note(Activity.RUNNING, step)
      state, on_device = trainer.step(state, frozen, inputs)
      queued.append((step, on_device, inputs, waiting))

      due = _due(config, step)
      asked_to_save, asked_to_stop = interruptions.poll()
      stops = step == last or asked_to_stop
      saves = due.checkpoint or asked_to_save or stops
      pauses = due.logging or saves or step <= first + 2 or step in profiler.switches_at

      # Unless the loop pauses, it reads the metrics of the step before, so the devices never idle.
      while len(queued) > (0 if pauses else 1):
        done, on_device, inputs, waiting = queued.popleft()
        metrics = {name: value.item() for name, value in jax.device_get(on_device).items()}
        timed_from, timed_until = timed_until, clock()
        throughput.add(inputs, timed_until - timed_from, waiting)
        progress.estimate(done, timed_until - timed_from)
        in_a_row, skipped = metrics.pop("skipped_in_a_row"), metrics["skipped_steps"]
        faults.check_skipped(done, in_a_row, skipped, config.steps, config.model.dtype)
        interval.add(metrics)
        progress.show(done, interval.means()["loss"], throughput, due.logging and done == step)
        checkpoints.check()
      if not pauses:
        continue

      if step in profiler.switches_at:
        profiler.switch()
      if due.evaluation or step == last:
        evaluation = trainer.evaluate(state.params, frozen, watchdog)
        progress.show_evaluation(step, evaluation.scores, best.metric)
      if due.evaluation:
        best.offer(step, state.params, evaluation.scores)
      if due.logging:
        line = interval.means()
        line["learning_rate"] = trainer.learning_rate(max(step - 1 - skipped, 0))
        line |= throughput.rates()
        if due.evaluation:  # Not that at `stop_at_step`, so the history equals an unbroken run's.
          line |= evaluation.scores
        writer.write_scalars(step, line, evaluation.plots)
        interval, throughput = Interval(), Throughput(config.batch_size, trainer.peak_step_seconds)
      is_early = due.evaluation and step < config.steps and has_stalled(step)
      if is_early or step == config.steps:
        result = _final_scores(trainer, best, step, state.params, frozen, evaluation, watchdog)
        result = {"step": step, **result, "skipped_steps": skipped}
        result |= {"stopped_early": True} if is_early else {}
        writer.write_result(result)
        watchdog.note(Activity.SAVING, step)
        writer.write_report(evaluation.plots)
      elif due.evaluation or step == last:
        writer.write_result({"step": step, **evaluation.scores, "skipped_steps": skipped})
      if saves or is_early:
        watchdog.note(Activity.SAVING, step)
        interruptions.note_save()
        writer.flush()  # A checkpoint must never be ahead of what people read.
        kept = config.keep_checkpoints, config.keep_every, longer.branch_step(config)
        checkpoints.save(step, state, frozen, *kept, interval.stored())
      if stops or is_early:
        break
      timed_until = clock()  # Evaluating and saving are not part of a step.

    profiler.close()
    hosts.on_each(checkpoints.close)
    if not result:
      hosts.on_each(lambda: writer.write_report(evaluation.plots))
  if result:
    conclude(trainer.task, result, str(folder))
  else:
    log.info(f"Stopped and saved at step {step} of {config.steps}. Run again to go on from there.")
