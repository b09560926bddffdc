import os
import shutil

import pytest

from plmx.launch import bundle
from tests import support

AWKWARD = "a b'c\"$(touch pwned);`x`"
REMOTE = ("--workdir=gs://pail/run", "--config.data.path=gs://pail/corpus")


@pytest.fixture
def project(toy_corpus):
  """The current folder: a user's code and corpus."""
  with support.working_in_a_copy_of(toy_corpus, "corpus") as folder:
    (folder / "own_masks.py").write_text(
      "import yaml\nfrom plmx.data.pretraining.masking import choose_tokens as choose\n"
    )
    yield folder


@pytest.fixture
def no_code(monkeypatch):
  """Ships nothing, since finding what to ship takes a second."""
  monkeypatch.setattr(bundle, "collect", lambda *_: bundle.Bundle({}, "code/mine.py"))


def scripts_of(capsys, target, *flags):
  """Those of a dry run, by their names."""
  _, (shown,), _ = support.command(
    capsys, "launch", target, "--config=nezha_tiny", *flags, "--dry_run"
  )
  return {os.path.basename(path): text for path, text in shown["files"].items()}


def tool(name):
  return shutil.which(name) or support.missing(f"needs {name} on the PATH")
