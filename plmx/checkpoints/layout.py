"""Where things lie in a run folder. An orbax export has the same names for what it shares.

config.json          the settings, and the format's name and version
result.json          the last evaluation
model.json           the encoder, its head and its pooling
checkpoints/STEP/    params/, training/, unlogged.json and checksums.json
best/STEP/           params/, scores.json and checksums.json. If a run has it, this is its model
finished/STEP/       checkpoints of a shorter run, which a longer one has left behind
frozen/              the parameters that never change
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plmx import files, storage
from plmx.errors import Error

FORMAT, FORMAT_VERSION = "run folder", 2

CONFIG = "config.json"
RESULT = "result.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
DESCRIPTION = "model.json"
TENSORBOARD = "tensorboard"
CHECKPOINTS = "checkpoints"
BEST = "best"
FINISHED = "finished"
FROZEN = "frozen"
TRACKERS = "trackers.json"  # The run's id in each.
LOCK = ".lock"
OWNER = ".owner"  # A token of the run that may write.
TRIAL = ".trial"  # A tiny checkpoint, which shows that every host can write one.
UNSAVED = ".unsaved"  # Present until the first checkpoint is complete.

# In a checkpoint.
PARAMS = "params"
TRAINING = "training"
SCORES = "scores.json"
UNLOGGED = "unlogged.json"  # The sums of the metrics since the last line of the history.
CHECKSUMS = "checksums.json"


def _steps_among(objects: Iterable[str]) -> list[int]:
  names = (name.removesuffix(f"/{CHECKSUMS}") for name in objects)
  return sorted(int(name) for name in names if name.isdigit())


def steps_in(folder: files.PathLike) -> list[int]:
  """The steps that have a complete checkpoint, in order.

  On a disk, a checkpoint is written under another name and then renamed. A bucket has no renaming,
  so there a checkpoint is complete once it has its checksums.
  """
  if storage.is_remote(folder):
    return _steps_among(storage.names(folder))
  return _steps_among(path.name for path in Path(folder).glob("*"))


def is_complete(checkpoint: files.PathLike) -> bool:
  if storage.is_remote(checkpoint):
    return storage.read(f"{checkpoint}/{CHECKSUMS}") is not None
  return Path(checkpoint).exists()


def root_of(path: Path) -> Path:
  """The run folder of a checkpoint. Any other folder is its own root."""
  if path.name.isdigit() and path.resolve().parent.name in (CHECKPOINTS, BEST, FINISHED):
    return path.resolve().parents[1]
  return path


def record_in(folder: Path) -> dict[str, Any] | None:
  """Its config.json, if it is a run folder. A Hugging Face folder has a file of that name too."""
  if not (folder / CONFIG).is_file():
    return None
  record = files.read_json(folder / CONFIG)
  return record if isinstance(record, dict) and record.get("format") == FORMAT else None


def newest_params(path: Path) -> Path:
  """Those of an export or a checkpoint. For a run folder, its best ones, or else its latest."""
  places = [path]
  for name in (BEST, CHECKPOINTS):
    if steps := steps_in(path / name):
      places.append(path / name / str(steps[-1]))
  for place in places:
    if (place / PARAMS).is_dir():
      return place / PARAMS
  if (path / "model.onnx").exists():
    raise Error(f"{path} is an ONNX export, which is for onnxruntime. Give the model it came from.")
  raise Error(f"{path} has no checkpoint yet. Let its run save one, or give another model.")


def model_files(objects: list[str]) -> list[str]:
  """Of a run in a bucket, what its model needs: not the optimizer or older weights."""
  if CONFIG not in objects:
    return objects
  unneeded = (f"{BEST}/", f"{CHECKPOINTS}/", f"{FINISHED}/", f"{TENSORBOARD}/", ".")
  needed = [name for name in objects if not name.startswith(unneeded)]
  for folder in (BEST, CHECKPOINTS):
    if steps := _steps_among(name.removeprefix(f"{folder}/") for name in objects):
      parts = f"{folder}/{steps[-1]}/{PARAMS}/", f"{folder}/{steps[-1]}/{CHECKSUMS}"
      return needed + [name for name in objects if name.startswith(parts)]
  return needed
