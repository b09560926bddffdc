"""The two promises. Add to what these tests pin, but never change or regenerate it."""

import ast
import inspect
import json
import pkgutil
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import plmx
from plmx.checkpoints import graph_run
from plmx.config import defaults, recipes
from plmx.data.pretraining.masking import Candidates
from plmx.data.random import RowRandom
from plmx.inference.model import Model
from plmx.tasks.base import Context
from plmx.tasks.objectives.masked import MaskedLM
from plmx.tasks.text import tokens_of
from tests import pages, support
from tests.tour import code_blocks

ARGUMENTS = {
  plmx.get_config: "experiment",
  plmx.run: "config workdir callbacks",
  plmx.load: "model dtype attention attention_module mlp_module norm_module",
  Model.tokenize: "self texts",
  Model.decode: "self ids",
  Model.hidden_states: "self input_ids attention_mask token_type_ids layers",
  Model.attention_maps: "self text",
  Model.fill_mask: "self text top_k",
  Model.embed: "self texts pooling normalize",
  Model.predict: "self records",
  Model.export: "self output format max_length",
  defaults.pretraining: "encoder size",
  defaults.finetuning: "kind",
  defaults.contrastive: "",
  defaults.graph: "",
  defaults.training: "kind",
  recipes.Schedule: "learning_rate batch_size epochs warmup",
  recipes.pick: "variant table",
  recipes.finetuning: "kind seq_len schedule",
  recipes.contrastive: "encoder prompt_length schedule",
  recipes.linkbert_finetuning: "kind seq_len schedule",
  recipes.modernbert: "size",
  recipes.modernbert_phase: "size phase first_rate later_rate warmup_tokens",
  recipes.use_roberta_adam: "config",
  plmx.Task: "config",
  plmx.Task.Parameters: "trainable frozen",
  plmx.Task.Output: "losses metrics outputs carry",
  plmx.Task.keys: "self step rows",
  MaskedLM: "config",
  tokens_of: "batch",
  RowRandom.uniform: "self name width",
}
# Users override these, so they may not even gain an optional argument.
HOOKS = {
  "init": "key",
  "init_carry": "",
  "batch": "step rows",
  "shared": "step",
  "weights": "batch",
  "forward": "params batch context",
  "couple": "outputs",
  "eval_batch": "rows",
  "eval_shared": "",
  "score": "outputs",
  "for_test": "",
  "fingerprints": "",
  "save_assets": "folder",
  "describe": "batch",
}
PUBLIC = {
  "plmx": "Error Task get_config load run",
  "plmx.config.defaults": "Config contrastive finetuning graph pretraining training",
  "plmx.config.recipes": (
    "Schedule contrastive finetuning linkbert_finetuning modernbert modernbert_phase pick "
    "use_roberta_adam"
  ),
  "plmx.tasks.objectives.masked": "MaskedLM",
  "plmx.tasks.text": "tokens_of",
}
PUBLIC_NAMES = {f"{module}.{name}" for module, names in PUBLIC.items() for name in names.split()}
EXAMPLES = [*support.ROOT.glob("experiments/*.py"), *support.ROOT.glob("notebooks/*.ipynb")]


@pytest.mark.parametrize("function", ARGUMENTS)
def test_a_public_function_keeps_its_arguments_and_needs_no_new_one(function):
  promised, found = ARGUMENTS[function].split(), inspect.signature(function).parameters
  assert list(found)[: len(promised)] == promised
  assert all(p.default is not p.empty for p in list(found.values())[len(promised) :])


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_of_a_task_keeps_its_arguments(hook):
  found = inspect.signature(getattr(plmx.Task, hook)).parameters
  assert list(found) == ["self", *HOOKS[hook].split()]


def test_a_task_needs_no_new_hook_and_is_given_the_same_values():
  assert plmx.Task.__abstractmethods__ <= {"init", "batch", "forward"}
  assert {"best_by", "eval_rows", "flops_per_row", "train_rows"} <= set(dir(plmx.Task))
  assert {"training", "frozen", "shared", "carry"} <= set(inspect.signature(Context).parameters)
  assert {"ids", "allowed", "word_starts", "budget"} <= set(Candidates._fields)


@pytest.mark.parametrize("name", sorted(PUBLIC_NAMES))
def test_a_public_name_exists_and_is_listed(name):
  assert pkgutil.resolve_name(name) is not None
  page, (module, _, last) = (support.ROOT / "docs/interface.md").read_text(), name.rpartition(".")
  assert re.search(rf"(?m)^\|.*`{module}\.(\w+[^|]*`\.)?{last}\b|^\|.*`{name}\b", page)


def python_in(path):
  if path.suffix == ".md":
    return "\n".join(code_blocks(path, "python"))
  if path.suffix == ".py":
    return path.read_text()
  cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
  return re.sub(r"(?m)^( *)[%!].*", r"\1pass", "\n".join("".join(c["source"]) for c in cells))


def internal_names(source):
  """Those of plmx that the code imports, or reaches through what it imports."""
  nodes, imported = list(ast.walk(ast.parse(source))), {"plmx": "plmx"}
  for node in nodes:
    if isinstance(node, ast.Import | ast.ImportFrom):
      prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
      imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
  used = set(imported.values())
  for node in nodes:
    if isinstance(node, ast.Attribute):
      first, _, rest = ast.unparse(node).partition(".")
      used.add(f"{imported.get(first)}.{rest}")

  def is_public(name):
    """A public name, a module on the way to one, or a member of one."""
    pairs = ((f"{name}.", f"{public}.") for public in PUBLIC_NAMES)
    return any(a.startswith((b, f"{b[:-1]}(")) or b.startswith(a) for a, b in pairs)

  return {name for name in used if name.split(".")[0] == "plmx" and not is_public(name)}


@pytest.mark.parametrize("path", [*sorted(EXAMPLES), *pages.PAGES], ids=lambda path: path.name)
def test_an_example_uses_only_public_names(path):
  assert internal_names(python_in(path)) == set()


@pytest.mark.parametrize(
  "source",
  [
    "import plmx.files",
    "from plmx import log",
    "from plmx.tasks.text import TextTask",
    "from plmx.config import defaults as d; d.SIZES",
    "import plmx; plmx.config.recipes._scheduled()",
  ],
)
def test_an_internal_name_is_noticed(source):
  assert internal_names(source)


RUNS = ["transe", "bert", "nezha", "xlnet", "linkbert", "ernie", "promcse", "simcse"]
RUNS += ["classify", "regress", "tag"]
EXPORTS = ["hf", "hf_embedder", "hf_xlnet", "orbax"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
  with tarfile.open(support.ROOT / "tests/stored/version_1.tar.xz") as archive:
    archive.extractall(folder := tmp_path_factory.mktemp("version_1"), filter="data")
  return folder


@pytest.fixture
def stored(unpacked, tmp_path, monkeypatch):
  """What the first release computed from its files, which are now in the current folder."""
  shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
  monkeypatch.chdir(tmp_path)
  return json.loads((tmp_path / "expected.json").read_text())


def config_of(run):
  return support.changed(plmx.get_config(run["experiment"]), **run["settings"])


def assert_same(got, want):
  """What is new in `got` is let pass."""
  if isinstance(want, dict):
    for key in want:
      assert_same(got[key], want[key])
  elif isinstance(want, list):
    for pair in zip(got, want, strict=True):
      assert_same(*pair)
  else:
    assert got == (pytest.approx(want, rel=1e-5, abs=1e-5) if isinstance(want, float) else want)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_goes_on_by_the_same_command_as_it_would_have(stored, name):
  run, folder = stored["runs"][name], Path("stopped", name)
  plmx.run(support.changed(config_of(run), stop_at_step=3), folder)
  assert plmx.run(config_of(run), folder)["step"] == 4
  # XLNet's attention biases no longer decay, by 1e-4 a step. That first shows in the fourth.
  steps = 3 if name == "xlnet" else 4
  got, want = (support.history(Path(x, name), "loss")[:steps] for x in ("stopped", "finished"))
  assert_same(got, want)


def edit_json(path, change):
  value = json.loads(Path(path).read_text())
  change(value)
  Path(path).write_text(json.dumps(value))


def keep_lines(name, is_kept):
  """To a run, this is the same as a reader that now leaves the other lines out."""
  lines = Path(name).read_text().splitlines(keepends=True)
  Path(name).write_text("".join(line for n, line in enumerate(lines) if is_kept(n, line)))


def assert_goes_on_once(config, folder, name, capsys):
  assert plmx.run(support.changed(config, stop_at_step=3), folder)["step"] == 3
  assert "reads raw files otherwise" in capsys.readouterr().err
  assert plmx.run(support.changed(config, stop_at_step=3), folder)["step"] == 3
  assert "reads raw files otherwise" not in capsys.readouterr().err
  keep_lines(name, lambda n, _: n != 5)
  with pytest.raises(plmx.Error, match="has other content"):
    plmx.run(config, folder)


def test_a_run_on_raw_text_goes_on_with_its_own_vocabulary(stored, capsys):
  edit_json("stopped/bert/config.json", lambda record: record["data"].update(path="pages.jsonl"))
  keep_lines("pages.jsonl", lambda n, _: n > 3)
  config = support.changed(config_of(stored["runs"]["bert"]), **{"data.path": "pages.jsonl"})
  assert_goes_on_once(config, "stopped/bert", "pages.jsonl", capsys)
  assert plmx.load("stopped/bert").tokenize(["the red"]) == plmx.load("finished/bert").tokenize(
    ["the red"]
  )


def test_a_run_whose_examples_lose_a_label_keeps_its_head_and_its_steps(stored, capsys):
  labels = ["1", "0"]  # Not in the order that the data would give.
  edit_json("stopped/classify/model.json", lambda model: model["head"].update(labels=labels))
  Path("labels.jsonl").write_text(Path("labels.jsonl").read_text().replace('"no"', "0"))
  keep_lines("labels.jsonl", lambda _, line: '"yes"' not in line)
  config = support.changed(
    config_of(stored["runs"]["classify"]), steps=None, **{"data.encoding": "cp1252"}
  )
  assert_goes_on_once(config, "stopped/classify", "labels.jsonl", capsys)
  assert list(plmx.load("stopped/classify").predict([{"text": "red"}])[0]["scores"]) == labels


def test_a_contrastive_run_goes_on_with_other_rows(stored, capsys):
  keep_lines("triplets.csv", lambda n, _: n != 1)
  assert_goes_on_once(config_of(stored["runs"]["simcse"]), "stopped/simcse", "triplets.csv", capsys)


def test_a_graph_keeps_the_numbers_of_its_names_and_its_held_out_triples(stored, capsys):
  def named(split):
    graph = graph_run.read_run("stopped/transe")[0]
    return {
      f"{graph.entities[h]}\t{graph.relations[r]}\t{graph.entities[t]}"
      for h, r, t in graph.splits[split]
    }

  train, valid = named("train"), named("valid")
  gone = {line for line in train if line.startswith("Q0")}  # Those that numbered the names.
  keep_lines("triples.tsv", lambda _, line: line.strip() not in gone)
  assert_goes_on_once(config_of(stored["runs"]["transe"]), "stopped/transe", "triples.tsv", capsys)
  assert gone and (named("train"), named("valid")) == (train - gone, valid)


@pytest.mark.parametrize(
  "name, file, old", [("classify", "labels.jsonl", "yes"), ("transe", "triples.tsv", "Q3")]
)
def test_a_name_that_the_weights_have_no_place_for_is_refused(stored, name, file, old):
  Path(file).write_text(Path(file).read_text().replace(old, "novel"))
  with pytest.raises(plmx.Error, match=r"(?s)'novel'.*start a new run"):
    plmx.run(config_of(stored["runs"][name]), f"stopped/{name}")


def test_a_prepared_corpus_or_another_file_is_not_taken_for_a_new_reading(stored):
  changed = {"data.path": "0" * 64}
  edit_json("stopped/bert/config.json", lambda record: record["fingerprints"].update(changed))
  keep_lines("labels.jsonl", lambda n, _: n > 0)
  Path("labels.jsonl").rename("other.jsonl")
  for name, path in ("bert", "corpus"), ("classify", "other.jsonl"):
    config = support.changed(config_of(stored["runs"][name]), **{"data.path": path})
    with pytest.raises(plmx.Error, match=r"data\.path has other content"):
      plmx.run(config, f"stopped/{name}")


def test_finished_runs_are_found_finished_and_compared(stored, capsys):
  for name, run in stored["runs"].items():
    assert plmx.run(config_of(run), f"finished/{name}") == run["result"]
  status, (report,), _ = support.command(capsys, "report", "finished")
  assert status == 0 and len(report["groups"]) == len(RUNS)


@pytest.mark.parametrize(
  "folder", [*(f"finished/{name}" for name in RUNS[1:]), *(f"exports/{name}" for name in EXPORTS)]
)
def test_a_model_computes_what_it_did(stored, folder):
  model, want = plmx.load(folder), stored["models"][folder]
  assert_same(model.embed([stored["text"]])[0].tolist(), want["vector"])
  if "record" in want:
    assert_same(model.predict([want["record"]])[0], want["prediction"])


def test_the_onnx_export_runs(stored):
  runtime, model = support.need("onnxruntime"), plmx.load("finished/classify")
  session = runtime.InferenceSession("exports/onnx/model.onnx")
  ids = np.array([[2, 17, 6, 9, 12, 19, 18, 16, 3]])
  assert model.decode(ids[0, 1:-1]) == stored["text"]
  given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
  (logits,) = session.run(["logits"], {x.name: given[x.name] for x in session.get_inputs()})
  want = stored["models"]["finished/classify"]["prediction"]["scores"]
  assert_same(scipy.special.softmax(logits[0]).tolist(), list(want.values()))


def test_vectors_and_anchors_open_whole(stored, capsys):
  for source in ("exports/vectors", "finished/transe", "exports/orbax"):
    output = source.replace("/", "_")
    assert support.command(capsys, "export", source, "--format=vectors", "--output", output)[0] == 0
    np.testing.assert_array_equal(
      *(np.load(f"{x}/vectors.npy") for x in (output, "exports/vectors"))
    )
  flags = "--anchors=anchors", "--output=again.jsonl"
  assert support.command(capsys, "link", "labels.jsonl", *flags)[0] == 0
  assert (
    "Q3" in (linked := Path("linked.jsonl").read_text())
    and Path("again.jsonl").read_text() == linked
  )
