"""What a run takes over from its folder, and which changes of the config it refuses."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

import plmx
from plmx import files, hosts, log, plugins, user_code
from plmx.checkpoints import layout, run_record
from plmx.checkpoints.run_folder import Checkpoints, RunFolder
from plmx.checkpoints.run_record import RunRecord
from plmx.config.defaults import Config
from plmx.config.flat import flatten, to_plain
from plmx.config.keys import all_settings
from plmx.config.setting import UNCHANGED, Setting
from plmx.data.corpus import is_corpus
from plmx.data.knowledge import store
from plmx.errors import Error, TemporaryError
from plmx.tasks.base import Task
from plmx.train import execution, longer
from plmx.train.history import evaluations_without_gain, read_history
from plmx.train.trainer import local_copies, make_task, with_data_stored

_FILES = ("data.path", "data.eval_path", "data.test_path")
# If unset, these follow from the data, which the first release may have read otherwise.
_FROM_THE_DATA = ("steps", "eval_every", "task.pooling", "task.null_threshold")


def fingerprints(task: Task) -> dict[str, str | None]:
  """Of the task's data, and of the user's code that its config names."""
  settings, found = all_settings(), dict[str, str | None](task.fingerprints())
  for key, value in flatten(task.config).items():
    if callable(value) or (key in settings and settings[key].is_code and plugins.is_custom(value)):
      found |= user_code.fingerprints(key, plugins.load_custom(key, value))
  return found


def identity(task: Task) -> dict[str, Any]:
  """What the hosts of one job must have in common. Data counts by its content, not its path."""
  hashes = fingerprints(task)
  settings = {k: v for k, v in flatten(to_plain(task.config)).items() if k not in hashes}
  contents = {f"The content of {key}": value for key, value in hashes.items()}
  return {"plmx's version": plmx.__version__, **settings, **contents}


def read_record(workdir: RunFolder) -> RunRecord | None:
  """A run that the first release left before its first step starts again as a new one."""
  record = run_record.read(workdir.local, str(workdir))
  if record and record.version == 1 and not Checkpoints(workdir).steps():
    return record if read_history(workdir.local) else None
  return record


def _stand_ins(workdir: RunFolder, record: RunRecord, given: Mapping[str, Any]) -> dict[str, Any]:
  """The settings for which a resumed run's own folder stands in.

  `init_from` may be gone by now, and the built-in sample's entity vectors may have changed. A run
  of the first release also keeps its vocabulary and labels, which today may come out otherwise.
  """
  stored, found = record.settings, dict[str, Any]()
  if stored.get("init_from") and given.get("init_from"):
    found["init_from"] = str(workdir)
  elif given.get("data.entity_vectors", "") is None and (workdir.local / store.FOLDER).is_dir():
    found["data.entity_vectors"] = str(workdir)
  if record.version == 1 and (description := workdir.local / layout.DESCRIPTION).exists():
    if "data.tokenizer" in given and to_plain(given["data.tokenizer"]) == stored["data.tokenizer"]:
      found["data.tokenizer"] = str(workdir)
    if "data.labels" in given and not given["data.labels"]:
      found["data.labels"] = tuple(files.read_object(description)["head"]["labels"]) or None
  return found


def _defaults_of_version_1(record: RunRecord, given: Mapping[str, Any]) -> dict[str, Any]:
  """For a run that began before some defaults changed, and before some keys came."""
  stored, settings = record.settings, all_settings()
  kept = {
    key: stored.get(key, settings[key].in_version_1)
    for key in given
    if key in settings and settings[key].in_version_1 is not UNCHANGED
  }
  kept = {key: value for key, value in kept.items() if value != given[key]}
  if kept:
    listed = ", ".join(f"{key}={value}" for key, value in kept.items())
    log.info(f"An earlier release began this run, so it keeps {listed}.")
  return kept | {key: stored.get(key) for key in _FROM_THE_DATA if given.get(key, "") is None}


def open_task(config: Config, workdir: RunFolder) -> tuple[Task, Mesh]:
  """`make_task`, on every host, for a run that `workdir` may hold already."""
  config = with_data_stored(config)

  def look() -> tuple[dict[str, Any], dict[str, Any], bool, bool]:
    workdir.pull()
    if not (record := read_record(workdir)):
      return {}, {}, False, False
    given, is_old = flatten(config), record.version == 1
    stand_ins = _stand_ins(workdir, record, given) if Checkpoints(workdir).steps() else {}
    kept = _defaults_of_version_1(record, given) if is_old else {}
    return stand_ins, kept, is_old, record.has_old_reading

  stand_ins, kept, is_old, has_old_reading = hosts.on_leader(look)  # Before data is prepared.
  if kept:
    config = config.copy_and_resolve_references()
    config.update_from_flattened_dict(kept)

  def make() -> tuple[Task, Mesh]:
    try:
      task, mesh = make_task(config, stand_ins)
      if is_old:
        task.keep_numbering(Path(local_copies(str(workdir))))
    except Error as error:
      if not has_old_reading or isinstance(error, TemporaryError):
        raise
      raise Error(
        f"{error}\nAn earlier release began {workdir}, and may have read its files otherwise. The "
        "keys that say how to read them may be given now. But its weights have no place for a "
        "label or an entity that it did not see: for those, start a new run in another --workdir."
      ) from error
    return task, mesh

  return hosts.on_each(make)


def _before_it_came(setting: Setting | None) -> Any:
  """The value of a key in a run that is older than the key."""
  if setting is None:
    return None
  return setting.default if setting.in_version_1 is UNCHANGED else setting.in_version_1


def _names_the_same_raw_files(key: str, stored: dict[str, Any], now: dict[str, Any]) -> bool:
  """Unset, a split is taken from `data.path`, and that is the built-in sample."""
  if key not in _FILES or now.get(key) != stored.get(key):
    return False
  if now.get(key) is None:
    return key == "data.path" or _names_the_same_raw_files("data.path", stored, now)
  paths = now[key] if isinstance(now[key], list | tuple) else str(now[key]).split(",")
  return not all(is_corpus(str(path).strip()) for path in paths)


def _kept_execution(record: RunRecord, now: Mapping[str, Any], devices: str) -> dict[str, Any]:
  """What the machine chose before. On other devices, or another mesh, only the type is kept."""
  stored = record.settings
  is_same_mesh = all(now[key] == stored[key] for key in now if key.startswith("mesh."))
  keys = execution.AUTOMATIC if record.devices == devices and is_same_mesh else ["model.dtype"]
  return {
    key: stored[key]
    for key in keys
    if now.get(key) == execution.AUTOMATIC[key]
    and key in stored
    and not plugins.is_custom(stored[key])
  }


def check_resume(workdir: RunFolder, task: Task, devices: str) -> dict[str, Any]:
  """Refuses a change of meaning, and returns the stored values of the `auto` settings."""
  if not (record := read_record(workdir)):
    return {}
  stored, settings = record.settings, all_settings()
  now = flatten(to_plain(task.config))
  kept = _kept_execution(record, now, devices)
  now |= kept

  changes, read_otherwise = [], []
  free = longer.KEYS if longer.is_longer(stored, task.config) else ()
  for key, value in now.items():
    setting = settings.get(key)
    before = stored.get(key, _before_it_came(setting))
    own_code = (
      setting and setting.is_code and (plugins.is_custom(value) or plugins.is_custom(before))
    )
    if before != value and key not in free and (not setting or not setting.may_change or own_code):
      changes.append(f"{key} was {before!r}, and is now {value!r}")
  for key, value in fingerprints(task).items():
    before = record.fingerprints.get(key)
    if not before or not value or before == value:
      continue
    if record.has_old_reading and _names_the_same_raw_files(key, stored, now):
      read_otherwise.append(key)
    elif key not in now:
      changes.append(f"{key} has changed")
    else:
      changes.append(
        f"{key} has other content: it was {stored.get(key)!r} ({before[:8]}), and is now "
        f"{now.get(key)!r} ({value[:8]})"
      )
  if changes:
    listed = "".join(f"\n  {change}" for change in changes)
    raise Error(
      f"{workdir} belongs to another config:{listed}\nGo back to those values to resume it, or "
      "choose another --workdir for a new run."
    )
  if read_otherwise:
    log.warn(
      f"An earlier release began {workdir}. This one reads raw files otherwise, and the data of "
      f"{', '.join(read_otherwise)} has changed. The run goes on with the new data, and keeps its "
      "vocabulary, labels and number of steps. It may have trained on what is now held out."
    )
  return kept


def has_stalled(workdir: RunFolder, task: Task, step: int) -> bool:
  """Whether `early_stopping` ends the run at `step`. It goes by the history, so resuming agrees."""
  patience = task.config.early_stopping
  if not patience:
    return False
  if not task.best_by or not task.eval_rows:
    raise Error(
      "early_stopping is set, but this run chooses its model by no dev score. Unset it or, in "
      "fine-tuning, give task.metric a metric."
    )
  return bool(evaluations_without_gain(workdir.local, task.best_by, step) >= patience)


def last_step(workdir: RunFolder, task: Task) -> int:
  """`steps`, unless the run has stopped early and today's `early_stopping` says so too."""
  path = workdir.local / layout.RESULT
  result = files.read_object(path) if path.exists() else {}
  step = result["step"] if "stopped_early" in result else 0
  return step if has_stalled(workdir, task, step) else task.config.steps


def first_step(workdir: RunFolder, config: Config, last: int) -> int:
  """How many steps of the run that `config` describes are done."""
  done, record = _steps_done(workdir, last), read_record(workdir)
  if done and record and longer.is_longer(record.settings, config):
    return longer.first_step(workdir, record.settings, config, done)
  return done


def _steps_done(workdir: RunFolder, steps: int) -> int:
  """Only a run that died before its first checkpoint starts again."""
  checkpoints = Checkpoints(workdir)
  if step := checkpoints.latest_valid_step():
    return step
  if checkpoints.is_unsaved():
    return 0
  result = workdir.local / layout.RESULT
  if result.exists() and files.read_object(result).get("step") == steps:
    return steps
  if not (history := read_history(workdir.local)):
    return 0
  raise Error(
    f"{workdir} has a history up to step {history[-1]['step']:,}, but no checkpoint. Put its "
    "checkpoints back to go on, or choose another --workdir to start again."
  )
