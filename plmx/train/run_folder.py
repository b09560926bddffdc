"""A run folder's config.json: what it records, and what a resumed run may change."""

from pathlib import Path
from typing import Any

import plmx
from plmx import files, plugins
from plmx.config.flat import flatten, to_plain
from plmx.config.keys import all_settings
from plmx.errors import Error
from plmx.tasks.base import Task

FORMAT, FORMAT_VERSION = "run folder", 1
CONFIG, RESULT = "config.json", "result.json"
_HEADER = ("format", "format_version", "plmx_version", "devices", "fingerprints", "best_by")
_FOR_THESE_DEVICES = {
  "microbatch_size": 0,
  "model.remat": "auto",
  "model.attention": "auto",
  "model.row_kernels": "auto",
  "model.attention_tuning": "search",
  "model.layer_loop": "auto",
}


def read_record(workdir: Path, name: str | None = None) -> dict[str, Any] | None:
  """The folder's config.json, or None if the folder is new."""
  if (workdir / CONFIG).exists():
    return files.read_versioned(workdir / CONFIG, FORMAT, FORMAT_VERSION)
  if workdir.is_file() or any(not path.name.startswith(".") for path in workdir.glob("*")):
    raise Error(
      f"{name or workdir} exists, but is neither a run folder nor empty. Choose another --workdir."
    )
  return None


def _fingerprints(task: Task) -> dict[str, str | None]:
  settings = all_settings()
  code = {
    key: plugins.fingerprint(plugins.load_custom(key, value))
    for key, value in flatten(task.config).items()
    if key in settings and settings[key].is_code and plugins.is_custom(value)
  }
  return {**task.fingerprints(), **code}


def identity(task: Task) -> dict[str, Any]:
  """What the hosts of one job must have in common. Data counts by its content, not its path."""
  hashes = _fingerprints(task)
  settings = {k: v for k, v in flatten(to_plain(task.config)).items() if k not in hashes}
  contents = {f"The content of {key}": value for key, value in hashes.items()}
  return {"plmx's version": plmx.__version__, **settings, **contents}


def write_record(workdir: Path, task: Task, devices: str) -> None:
  header = (FORMAT, FORMAT_VERSION, plmx.__version__, devices, _fingerprints(task), task.best_by)
  files.write_json(
    workdir / CONFIG, dict(zip(_HEADER, header, strict=True)) | to_plain(task.config)
  )


def stored_settings(record: dict[str, Any]) -> dict[str, Any]:
  """By dotted key."""
  return flatten({key: value for key, value in record.items() if key not in _HEADER})


def adopt(workdir: str, record: dict[str, Any], task: Task, devices: str) -> None:
  """Gives the task's `auto` settings their stored values, and refuses a change of meaning."""
  stored, settings = stored_settings(record), all_settings()
  now = flatten(to_plain(task.config))
  automatic: dict[str, Any] = {"model.dtype": "auto"}
  if record["devices"] == devices and all(
    now[k] == stored[k] for k in now if k.startswith("mesh.")
  ):
    automatic |= _FOR_THESE_DEVICES
  kept = {
    key: stored[key]
    for key, auto in automatic.items()
    if now.get(key) == auto and key in stored and not plugins.is_custom(stored[key])
  }
  task.config.update_from_flattened_dict(kept)
  now |= kept

  changes = []
  for key, value in now.items():
    setting = settings.get(key)
    before = stored.get(
      key, setting.default if setting else None
    )  # The key may be newer than the run.
    own_code = (
      setting and setting.is_code and (plugins.is_custom(value) or plugins.is_custom(before))
    )
    if before != value and (not setting or not setting.may_change or own_code):
      changes.append(f"{key} was {before!r}, and is now {value!r}")
  for key, value in _fingerprints(task).items():
    before = record["fingerprints"].get(key)
    if before and value and before != value:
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
