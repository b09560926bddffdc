"""Runs each page's commands and Python in order, at tiny size, on stand-ins for their files.

It is not part of `make test`, but of `make manual`. The tour needs no shrinking, and has tour.py.
"""

import contextlib
import importlib.util
import shutil

import pytest

import plmx
from plmx.cli import common
from plmx.config.flat import flatten
from plmx.config.loading import experiment_name
from tests import pages, stand_ins, support, tour

SHORT = {"steps": 2, "batch_size": 4, "mesh.data": 1, "eval_every": 0, "data.seq_len": 64}
SHORT |= {"data.buckets": 1, "data.eval_rows": 4, "data.window_overlap": 8}
SMALL = {"model.num_layers": 2, "model.hidden_size": 16, "model.num_heads": 2, "model.mlp_size": 16}
FLAGS = {
  "sweep": ["--seeds=1"],
  "compare": ["--seeds=1", "--tokens=500"],
  "bench": ["--steps=1"],
  "tokenizer": ["--sample_characters=300000"],
  "launch": ["--dry_run"],
}
# What a page takes for granted, since another page made it.
BEFORE = {
  "results.md": [
    "plmx tokenizer pages.jsonl --kind unigram --vocab_size 2000 --output unigram",
    "plmx prepare pages.jsonl --tokenizer unigram --output corpus",
    "python -m plmx.main --config transe --config.data.path=graph",
  ],
  "data.md": [
    "plmx tokenizer my_text --vocab_size 2000 --output vocab",
    "plmx prepare my_books --tokenizer MODEL --output books",
  ],
  "scaling.md": ["plmx prepare my_text --tokenizer MODEL --output corpus"],
}


def value_of(flag, words):
  return words[words.index(flag) + 1] if flag in words else None


def shrinking(words):
  """The flags to add. A later flag overrules an earlier one."""

  def settings(group, experiment, flags, is_pretrained):
    known = flatten(common.changed_experiment(experiment, flags))
    wanted = SHORT if is_pretrained or known.get("init_from") else SHORT | SMALL
    return [f"--{group}.{key}={value}" for key, value in wanted.items() if key in known]

  added = [*FLAGS.get(words[1], ())]
  if "--config" in words and words[1] != "launch":
    own = [word for word in words if word.startswith("--config.")]
    added += settings("config", value_of("--config", words), own, False)
    if later := value_of("--then", words) or value_of("--task", words):
      added += settings("then", later.partition("=")[0], [], True)
  return added + ["--config.mesh.data=-1", "--config.batch_size=64"] * (words[1] == "plan")


def has_compiler(words):
  is_tpu = value_of("--topology", words).startswith("v")
  return importlib.util.find_spec("libtpu" if is_tpu else "jax_cuda12_plugin")


def place_made_by(words):
  if words[0] == "python":
    return value_of("--workdir", words) or f"runs/{experiment_name(value_of('--config', words))}"
  return value_of("--output", words)


@pytest.fixture(scope="module")
def blank_charts():
  """Here they are drawn."""


@pytest.fixture(scope="module")
def originals(real_data, tmp_path_factory):
  stand_ins.bring(real_data, folder := tmp_path_factory.mktemp("stand_ins"))
  return folder


@pytest.fixture
def folder(originals, bucket):
  """Any gs:// address leads to the emulator."""
  with support.working_in_a_copy_of(originals) as copy:
    yield copy


@contextlib.contextmanager
def with_a_cluster(words):
  """The words, with a Dask cluster on loopback in place of ADDRESS."""
  if "ADDRESS" not in words:
    yield words
    return
  options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
  with support.need("distributed").LocalCluster(host="127.0.0.1", **options) as cluster:
    yield [cluster.scheduler_address if word == "ADDRESS" else word for word in words]


@pytest.mark.parametrize(
  "page",
  [p for p in pages.PAGES if p.name != "tour.md" and pages.commands(p)],
  ids=lambda p: p.name,
)
def test_the_commands_of_a_page_succeed(page, folder):
  made = set()
  for words in [*(line.split() for line in BEFORE.get(page.name, ())), *pages.commands(page)]:
    if words[1] == "plan" and not has_compiler(words):
      continue  # Like the planner's own tests, it needs the compiler.
    if (place := place_made_by(words)) in made:  # Two examples, of which a user would take one.
      shutil.rmtree(place)
    made |= {place} - {None}
    print("$", *words)
    with with_a_cluster(words) as whole:
      assert pages.run(whole + shrinking(whole)) == 0, " ".join(words)


def python_blocks():
  for page in pages.PAGES:
    for block in tour.code_blocks(page, "python"):
      yield pytest.param(block, id=page.name)


@pytest.mark.parametrize("block", list(python_blocks()))
def test_the_python_of_a_page_runs(block, folder, monkeypatch):
  run = plmx.run
  monkeypatch.setattr(
    plmx, "run", lambda config, at: run(support.changed(config, stop_at_step=2), at)
  )
  exec(block, {"__name__": "__main__"})
