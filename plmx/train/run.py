"""`plmx.run`: starts a run, resumes it, or finds it finished."""

from pathlib import Path
from typing import Any

from plmx import files, log
from plmx.train import hardware, loop, optimizers, run_folder
from plmx.train.checkpoints import saved_steps
from plmx.train.progress import duration
from plmx.train.stepping import new_pace
from plmx.train.trainer import Trainer, make_task

_MANY_PASSES = 100


def _announce(trainer: Trainer) -> None:
  config, rows = trainer.config, trainer.task.train_rows
  log.info(
    f"Training {trainer.num_parameters:,} parameters in {config.model.dtype} on "
    f"{hardware.describe_devices(trainer.mesh)}: {config.steps:,} steps of "
    f"{config.batch_size:,} rows, each in {trainer.passes.count} micro-batch(es) of "
    f"{config.microbatch_size} per device"
    f"{', with layers recomputed' if config.model.remat == 'layers' else ''}."
  )
  if rows:
    passes = config.steps * config.batch_size / rows
    caution = " Expect it to learn them by heart." if passes > _MANY_PASSES else ""
    log.info(f"That is {passes:,.2f} passes over the {rows:,} training rows.{caution}")
  if at_peak := new_pace(trainer).mfu_seconds:  # On a small machine, even one step is long.
    log.info(
      f"At the devices' peak rate, a step would take {duration(at_peak)} and the run "
      f"{duration(at_peak * config.steps)}. The first step will show the real pace."
    )
  warmup = optimizers.warmup_steps(config.optimizer, config.steps)
  if warmup > config.steps:
    log.warn(
      f"The run ends inside its {warmup:,} warm-up steps. Set optimizer.warmup_fraction to "
      "scale them."
    )


def run(config: Any, workdir: files.PathLike) -> dict[str, Any]:
  """Runs `config` in `workdir` and returns the last evaluation. `config` is left as it is."""
  workdir = Path(workdir)
  record = run_folder.read_record(workdir)  # A wrong folder is refused before data is prepared.
  resumes = record and record.get("init_from") and saved_steps(workdir)
  task, mesh = make_task(config, workdir if resumes else None)
  config, devices = task.config, hardware.describe_devices(mesh)
  with run_folder.locked(workdir):
    if record := run_folder.read_record(workdir):
      run_folder.adopt(workdir, record, task, devices)
    first = max(saved_steps(workdir), default=0)
    last = min(config.stop_at_step or config.steps, config.steps)
    if first >= config.steps:
      log.info(f"{workdir} has already finished its {config.steps} steps.")
    elif first >= last:
      log.info(f"{workdir} is already at step {first}. Raise or remove stop_at_step to go on.")
    else:
      if first:
        log.info(f"Resuming {workdir} from step {first}.")
      trainer = Trainer(task, mesh, resumes=first > 0)
      run_folder.write_record(workdir, task, devices)
      task.save_assets(workdir)
      _announce(trainer)
      loop.train(trainer, workdir, first, last)
      log.info(f"The curves are in {workdir / 'report.html'}")
    result = workdir / run_folder.RESULT
    return files.read_json(result) if result.exists() else {"step": first}
