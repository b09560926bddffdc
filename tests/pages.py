"""The commands on the manual's pages, as a shell reads them."""

import subprocess
import tempfile

import plmx.main
from plmx import cli
from tests.support import ROOT
from tests.tour import code_blocks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# With no PATH, no program is found, and bash hands each command to this function instead.
_RECORDER = r"""
PATH=/nowhere
exec 3>&1
command_not_found_handle() { printf '%s\0' "$@" >&3; printf '\1' >&3; }
"""


def commands(page):
  """Each of plmx's, as a list of words."""
  script = _RECORDER + "".join(code_blocks(page)).replace(" &\n", "\n").replace("wait $!", "")
  with tempfile.TemporaryDirectory() as folder:
    said = subprocess.check_output(["bash", "-e", "-c", script], cwd=folder, text=True)
  found = [command.split("\0")[:-1] for command in said.split("\1")[:-1]]
  return [w for w in found if w[0] == "plmx" or w[:3] == ["python", "-m", "plmx.main"]]


def run(words):
  """In this process. Returns the exit status."""
  return cli.main(words[1:]) if words[0] == "plmx" else plmx.main.main(words[3:])
