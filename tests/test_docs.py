import re

from plmx.config import reference
from tests.support import ROOT


def test_the_config_page_is_current():
  page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
  assert page.strip() == "\n".join(reference.lines()), "Run `make docs`."


def test_links_lead_somewhere_and_the_readme_lists_every_page():
  pages, readme = list(ROOT.glob("docs/*.md")), ROOT / "README.md"
  for page in [*pages, readme, ROOT / "WORKSPACE.md"]:
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
      assert (page.parent / target).exists(), f"{page.name} links to {target}"
  assert [p.name for p in pages if f"docs/{p.name}" not in readme.read_text(encoding="utf-8")] == []
