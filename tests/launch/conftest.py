import pathlib
import shutil
import tempfile

import pytest

from tests import support

AWKWARD = "a b'c\"$(touch pwned);`x`"


@pytest.fixture
def project(monkeypatch, toy_corpus):
  """The current folder: a user's code and corpus, outside /tmp, which a launch would refuse."""
  with tempfile.TemporaryDirectory(prefix=".plmx-test-", dir=pathlib.Path.home()) as name:
    folder = pathlib.Path(name)
    shutil.copytree(toy_corpus, folder / "corpus")
    (folder / "own_masks.py").write_text(
      "import yaml\nfrom plmx.data.masking.token import choose\n"
    )
    monkeypatch.chdir(folder)
    yield folder


def tool(name):
  return shutil.which(name) or support.missing(f"needs {name} on the PATH")
