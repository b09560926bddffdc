"""The commands and files of a launch, which a dry run shows and any other runs."""

import dataclasses
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plmx import files, log
from plmx.errors import Error
from plmx.launch.bundle import Bundle

Command = Sequence[str]


def require(tool: str) -> None:
  if not shutil.which(tool):
    raise Error(f"{tool} is not on the PATH. Install it, or add --dry_run to see its input.")


def call(command: Command, capture: bool = True) -> str:
  """The tool's standard output. If that is not captured, it goes to standard error as it comes."""
  require(command[0])
  log.info(f"$ {shlex.join(command)}")
  output = subprocess.PIPE if capture else sys.__stderr__
  done = subprocess.run(command, stdout=output, text=True, stdin=subprocess.DEVNULL)
  if done.returncode:
    raise Error(f"{shlex.join(command[:4])} failed with status {done.returncode}; see above.")
  return (done.stdout or "").strip()


@dataclasses.dataclass(frozen=True)
class LaunchPlan:
  commands: Sequence[Command]
  stage: Path | None = None  # Where the bundle and the scripts are written first.
  bundle: Bundle | None = None
  scripts: Mapping[str, str] = dataclasses.field(default_factory=dict)
  runner: Callable[["LaunchPlan"], Any] | None = (
    None  # Takes the place of running each command in turn.
  )
  streams: bool = False  # Whether the output is for people.

  def show(self) -> dict[str, Any]:
    scripts = {str(Path(self.stage or "", name)): text for name, text in self.scripts.items()}
    commands = list(map(shlex.join, self.commands))
    log.info("".join(f"# {path}\n{text}\n" for path, text in scripts.items()) + "\n".join(commands))
    shipped = sorted(self.bundle.files) if self.bundle else []
    return {
      "commands": commands,
      "files": scripts,
      "shipped_files": len(shipped),
      "shipped": shipped,
    }

  def run(self) -> Any:
    if self.stage and self.bundle:
      if not self.stage.exists():
        with files.new_folder(self.stage) as draft:
          for name, content in self.bundle.files.items():
            files.make_folder((draft / name).parent)
            (draft / name).write_bytes(content)
      for name, text in self.scripts.items():
        files.write_text(self.stage / name, text)
    if self.runner:
      return self.runner(self)
    return {"output": "\n".join(call(c, not self.streams) for c in self.commands).strip()}
