import re

import pytest

from plmx.cli import common
from plmx.config import reference
from tests import pages
from tests.support import ROOT


def test_the_config_page_is_current():
  page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
  assert page.strip() == "\n".join(reference.lines()), "Run `make docs`."


def anchors(page):
  headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.M)
  return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
  readme, *manual = pages.PAGES
  for page in [*pages.PAGES, ROOT / "WORKSPACE.md"]:
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
      target = page.parent / name if name else page
      assert target.exists() and (not anchor or anchor in anchors(target)), (
        page.name,
        name,
        anchor,
      )
  assert [
    p.name for p in manual if f"docs/{p.name}" not in readme.read_text(encoding="utf-8")
  ] == []


@pytest.mark.parametrize(
  "words", [w for page in pages.PAGES for w in pages.commands(page)], ids=lambda w: " ".join(w)[:50]
)
def test_a_command_in_the_docs_has_real_flags_experiments_and_settings(words, monkeypatch):
  """This needs no data. `make manual` runs them."""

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
  assert pages.run(words) == 0
