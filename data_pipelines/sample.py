"""The built-in sample: the standard library's documentation strings, and a few pages of Chinese.

Modules and classes are the documents, references between them the links, and their names the
entities. The files are parsed, never imported. The text varies with the version of Python.
"""

import ast
import functools
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from plmx import log
from plmx.data.tables.records import Options
from plmx.data.text_files import Source
from plmx.data_pipelines.documents import Document, Mention
from plmx.data_pipelines.parts import File
from plmx.data_pipelines.readers import RawInputs, fields

_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
_CHINESE = Path(__file__).with_name("model_written_chinese.jsonl")
_SHORTEST = 200  # Characters.
_NAME = re.compile(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*")
_UNLIKE_A_WORD = re.compile(r"\.|.[A-Z]|lib$")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def _prose(owner: ast.Module | ast.ClassDef) -> str:
  """The docstrings of `owner` and its functions, a paragraph a line, without examples."""
  nodes = [owner, *(node for node in owner.body if isinstance(node, _FUNCTIONS))]
  paragraphs = (p for node in nodes for p in re.split(r"\n\s*\n", ast.get_docstring(node) or ""))
  lines = (" ".join(p.split()) for p in paragraphs if ">>>" not in p and "----" not in p)
  return "\n".join(line for line in lines if line and line.isprintable())


def _pages() -> Iterator[tuple[str, str, set[str]]]:
  """Each page's id and text, and the ids that its code refers to."""
  root = Path(sysconfig.get_path("stdlib"))
  top = [path for path in root.iterdir() if path.name not in _SKIPPED]
  for path in sorted(
    p for entry in top for p in (entry.rglob("*.py") if entry.is_dir() else [entry])
  ):
    parts = path.relative_to(root).with_suffix("").parts
    if path.suffix != ".py" or _SKIPPED.intersection(parts):
      continue
    module = ".".join(part for part in parts if part != "__init__")
    try:
      with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # Templates that only look like modules.
      continue
    classes = {
      f"{module}.{node.name}": node for node in tree.body if isinstance(node, ast.ClassDef)
    }
    imports = {
      alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names
    }
    yield module, _prose(tree), imports | classes.keys()
    for name, node in classes.items():
      yield name, _prose(node), {module, *(f"{module}.{ast.unparse(base)}" for base in node.bases)}


@functools.cache
def read() -> tuple[Document, ...]:
  pages = {name: (text, used) for name, text, used in _pages() if len(text) >= _SHORTEST}
  spellings = {spelling: name for name in pages for spelling in (name.rpartition(".")[2], name)}
  documents = []
  for name, (text, used) in pages.items():
    mentions = [
      Mention(*found.span(), spellings[found[0]])
      for found in _NAME.finditer(text)
      if found[0] in spellings and _UNLIKE_A_WORD.search(found[0])
    ]
    links = sorted(({m.entity for m in mentions} | (used & pages.keys())) - {name})
    documents.append(Document(name, text, name, links, mentions))
  source = Source(_CHINESE)
  chinese = fields.read(source, Options(), {key: key for key in ("id", "title", "text", "links")})
  return (*documents, *(d for block in chinese for d in block.records() if isinstance(d, Document)))


def triples() -> Iterator[tuple[str, str, str]]:
  """Its links as a knowledge graph."""
  for page in read():
    for target in page.links:
      is_inside = page.id.startswith(f"{target}.")
      holds = target.startswith(f"{page.id}.")
      yield page.id, "is_in" if is_inside else "holds" if holds else "refers_to", target


def announce(what: str, *lines: str) -> None:
  """Loudly, since a falling loss on the sample is easily taken for progress."""
  log.info("\n".join(["=" * 79, f"USING THE BUILT-IN SAMPLE: {what}", *lines, "=" * 79]))


class Sample(RawInputs):
  def __init__(self) -> None:
    super().__init__([])
    self.name = "the built-in sample"
    self.files = [File(Source(_CHINESE), lambda _: fields.as_blocks(read()), size=0)]
