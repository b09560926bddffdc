"""Runs docs/tour.md as a user would: in an empty folder, with the plmx that is on PATH.

PLMX_TEST_DATA=FOLDER python -m tests.tour
"""

import itertools
import json
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

TOUR = Path(__file__).parents[1] / "docs/tour.md"
MADE = ["runs/nezha_tiny/report.html", "vectors.npy", "labels.jsonl", "exported/README.md"]


def code_blocks(page, language="sh"):
  return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def bring_files(data, folder):
  with lzma.open(data / "corpora/linked/wikispeedia.jsonl.xz", "rt", encoding="utf-8") as file:
    pages = list(itertools.islice(file, 0, None, 40))
  (folder / "pages.jsonl").write_text("".join(pages), encoding="utf-8")
  (folder / "my_text").mkdir()
  for number, page in enumerate(pages):
    (folder / f"my_text/{number}.txt").write_text(json.loads(page)["text"], encoding="utf-8")
  shutil.copytree(data / "corpora/kg/codex-s", folder / "graph", copy_function=shutil.copyfile)
  for name, source in {
    "titles.jsonl": "corpora/kg/codex-s/entities.jsonl.xz",
    "reviews.tsv": "tasks/glue/SST-2/dev.tsv.xz",
  }.items():
    (folder / name).write_bytes(lzma.decompress((data / source).read_bytes()))
  (folder / "words.txt").write_text("photosynthesis\ntectonics\n")


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as folder:
    bring_files(Path(os.environ["PLMX_TEST_DATA"]), Path(folder))
    subprocess.run(["bash", "-ev", "-c", "".join(code_blocks(TOUR))], cwd=folder, check=True)
    assert all(Path(folder, name).stat().st_size for name in MADE)
