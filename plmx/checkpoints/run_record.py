"""A run folder's config.json: the settings, the devices, and hashes of the data and the code."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import plmx
from plmx import files
from plmx.checkpoints.layout import CONFIG, FORMAT, FORMAT_VERSION
from plmx.config.flat import flatten
from plmx.errors import Error

PRETRAINED = "init_from"  # Among the fingerprints, that of the weights which the run started from.
_READ_ANEW = "read_anew"  # In a folder of version 1, once its fingerprints are today's readers'.


@dataclasses.dataclass(frozen=True)
class RunRecord:
  config: Mapping[str, Any]  # As plain, nested values.
  devices: str
  fingerprints: Mapping[str, str | None]
  best_by: str | None
  version: int = FORMAT_VERSION  # A run keeps the one that it began with.
  has_old_reading: bool = False  # The fingerprints are of the data as the first release read it.
  # For people to read: its `parameters` and `train_rows`, and the hub's id of its `base_model`.
  about: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  @property
  def settings(self) -> dict[str, Any]:
    """By dotted key."""
    return flatten(self.config)


def merit(metric: str, score: float | None) -> float:
  """A score of a run's `best_by`, turned so that higher is better."""
  if score is None or math.isnan(score):
    return -math.inf
  return -score if metric.endswith("loss") else score


def read(workdir: Path, name: str | None = None) -> RunRecord | None:
  """None if the folder is new. `name` is what errors call it."""
  if (workdir / CONFIG).exists():
    config = files.read_versioned(workdir / CONFIG, FORMAT, FORMAT_VERSION)
    version, is_read_anew = config.pop("format_version"), config.pop(_READ_ANEW, False)
    del config["format"], config["plmx_version"]
    header = config.pop("devices"), config.pop("fingerprints"), config.pop("best_by", None)
    about = config.pop("about", {})
    return RunRecord(config, *header, version, version == 1 and not is_read_anew, about)
  if workdir.is_file() or any(
    not path.name.startswith((".", files.OF_THE_DISK)) for path in workdir.glob("*")
  ):
    raise Error(
      f"{name or workdir} exists, but is neither a run folder nor empty. Choose another --workdir."
    )
  return None


def write(workdir: Path, record: RunRecord) -> None:
  header: dict[str, Any] = {
    "format": FORMAT,
    "format_version": record.version,
    "plmx_version": plmx.__version__,
    "devices": record.devices,
    "fingerprints": record.fingerprints,
    "best_by": record.best_by,
    "about": record.about,
  }
  if record.version == 1:
    header[_READ_ANEW] = True
  files.write_json(workdir / CONFIG, {**header, **record.config})
