import re
import shlex

import pytest

import plmx.main
from plmx import cli
from plmx.cli import common
from plmx.config import reference
from tests.support import ROOT
from tests.tour import shell_blocks

PROGRAMS = {"python -m plmx.main ": plmx.main.main, "plmx ": cli.main}


def test_the_config_page_is_current():
  page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
  assert page.strip() == "\n".join(reference.lines()), "Run `make docs`."


def test_links_lead_somewhere_and_the_readme_lists_every_page():
  pages, readme = list(ROOT.glob("docs/*.md")), ROOT / "README.md"
  for page in [*pages, readme, ROOT / "WORKSPACE.md"]:
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
      assert (page.parent / target).exists(), f"{page.name} links to {target}"
  assert [p.name for p in pages if f"docs/{p.name}" not in readme.read_text(encoding="utf-8")] == []


def commands():
  for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
    lines = "".join(shell_blocks(page)).replace("\\\n", " ").splitlines()
    yield from (line.partition(" > ")[0] for line in lines if line.startswith(tuple(PROGRAMS)))


@pytest.mark.parametrize("command", list(commands()), ids=lambda command: command[:50])
def test_a_command_in_the_docs_has_real_flags_experiments_and_settings(command, monkeypatch):
  """Most need data or hardware that is not here. Those of the tour are run whole."""

  def load_configs(arguments):
    own, later = common.own_and_later(arguments.overrides)
    named = getattr(arguments, "config", None) or []
    for experiment in [named] if isinstance(named, str) else named:
      common.changed_experiment(experiment, own)
    if later:
      task = getattr(arguments, "then", None) or arguments.task[0].partition("=")[0]
      common.changed_experiment(task, later)
    return 0

  monkeypatch.setattr(common, "_print_result", load_configs)
  monkeypatch.chdir(ROOT)
  start = next(start for start in PROGRAMS if command.startswith(start))
  words = shlex.split(command.removeprefix(start), comments=True)
  assert PROGRAMS[start]([word for word in words if not word.startswith("$")]) == 0
