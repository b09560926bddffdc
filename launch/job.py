"""What a launch runs, and the mistakes that it refuses before anything is rented."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from plmx import log, storage
from plmx.config.defaults import Config
from plmx.config.flat import flatten, to_plain
from plmx.config.keys import all_settings
from plmx.config.validation import validate
from plmx.errors import Error, TemporaryError

FOLDER = ".launch"  # In the run folder.
# For a shell's `case`: a fault that passes, and the SIGABRT or SIGKILL that ends the other hosts
# when one has met it.
PASSING_STATUSES = f"{TemporaryError.exit_status} | 134 | 137"
ATTEMPTS = 20  # Each waits some minutes for the bucket by itself.
_SPOT_CHECKPOINT_MINUTES = 5


def name_of(workdir: str) -> str:
  """The same for one run folder each time, and legal for all three tools."""
  words = re.sub(r"[^a-z0-9]+", "-", workdir.rpartition("/")[2].lower())[:24].strip("-")
  return f"plmx-{words or 'run'}-{hashlib.sha256(workdir.encode()).hexdigest()[:6]}"


@dataclasses.dataclass(frozen=True)
class Job:
  config: Config
  experiment: str
  overrides: Sequence[str]
  workdir: str
  is_dry: bool

  def arguments(self, experiment: str) -> list[str]:
    """Python's, with the experiment as it is called on the machines."""
    main = ["-P", "-m", "plmx.main", "--config", experiment, "--workdir", self.workdir]
    return [*main, *self.overrides]

  def on_spot_machines(self) -> "Job":
    """Saves sooner than by default, since a preemption may leave too little time for a save."""
    if self.config.checkpoint_minutes != all_settings()["checkpoint_minutes"].default:
      return self
    sooner = f"--config.checkpoint_minutes={_SPOT_CHECKPOINT_MINUTES}"
    return dataclasses.replace(self, overrides=[sooner, *self.overrides])

  def modules(self) -> set[str]:
    """Those that a setting names as `module:name`."""
    values = flatten(to_plain(self.config))
    code = [values.get(key) for key, setting in all_settings().items() if setting.is_code]
    return {value.rpartition(":")[0] for value in code if isinstance(value, str) and ":" in value}

  def places(self) -> list[tuple[str, str]]:
    """Each setting that may name a file, with each of its names."""
    settings, found = all_settings(), []
    for key, value in flatten(to_plain(self.config)).items():
      if value and key in settings and settings[key].kind is object and not settings[key].is_code:
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        names = [text] if os.path.exists(text) else text.split(",")
        found += [(key, name.strip()) for name in names if name.strip()]
    return found

  def check(self, is_reachable: Callable[[str], bool], has_our_files: bool) -> None:
    """`is_reachable` says whether the machines see a path that is no bucket's."""
    from plmx.data import corpus

    validate(self.config)
    places = self.places()
    if "path" in self.config.get("data", ()) and not self.config.data.path:
      raise Error("data.path is unset, so the job would train on the built-in sample. Set it.")
    for key, place in places:
      is_data = key.endswith("_path") or key == "data.path"
      is_local = not storage.is_remote(place) and (is_data or os.path.exists(place))
      if is_local and not is_reachable(place):
        raise Error(
          f"{key} is {place}, which the job's machines will not have. Copy it to a bucket, and "
          "give gs://..."
        )
      needs_corpus = self.config.task.kind == "pretrain" and key in ("data.path", "data.eval_path")
      if storage.is_remote(place) and self.is_dry:
        log.info(f"A dry run opens no bucket, so {place} is not checked.")
      elif storage.is_remote(place):
        names = storage.listing(place)
        _require(key, place, bool(names), not needs_corpus or corpus.MANIFEST in names)
      elif is_local and has_our_files:
        _require(key, place, os.path.exists(place), not needs_corpus or corpus.is_corpus(place))


def _require(key: str, place: str, exists: bool, is_prepared: bool) -> None:
  if not exists:
    raise Error(f"{key} is {place}, where there is nothing. Check the name.")
  if not is_prepared:
    raise Error(
      f"{key} is {place}, which is not a prepared corpus, so every rented machine would wait for "
      "it. Run `plmx prepare` first, and give its --output."
    )


def is_below(place: str, folders: Sequence[str]) -> bool:
  return any(Path(place).is_relative_to(folder) for folder in folders)
