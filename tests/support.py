"""What many tests share: oracles that may be absent, a toy corpus and small configs."""

import contextlib
import copy
import functools
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import plmx
from plmx import cli, main
from plmx.data import hub
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.data.tokenizers.wordpiece import SPECIAL_TOKENS
from plmx.data_pipelines.prepare import prepare

ROOT = Path(__file__).parents[1]
TOY_WORDS = 1500
ONE_PASS = 4096  # As a microbatch_size, which saves tracing the model to choose one.


def missing(reason):
  """Skips the test. CI sets PLMX_TEST_ALL, so that nothing is skipped there unnoticed."""
  (pytest.fail if os.environ.get("PLMX_TEST_ALL") else pytest.skip)(reason)


def need(module):
  """An optional package, such as torch."""
  try:
    return importlib.import_module(module)
  except ImportError:
    missing(f"needs {module}")


@functools.cache
def _hub_problem(model):
  try:
    hub.model_file(model, "config.json")
  except plmx.Error as error:
    return str(error)


def hub_model(model):
  """The id of a model, if it can be downloaded."""
  if problem := _hub_problem(model):
    missing(f"needs the model hub: {problem}")
  return model


def python(*arguments, env=None, **options):
  """Runs Python in a new process that can import the tests."""
  env = {**os.environ, **(env or {})}
  env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
  command = [sys.executable, *map(str, arguments)]
  return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def with_transformers4(*arguments):
  """Runs a script with transformers 4.41.2, the last release that has NEZHA."""
  folder = os.environ.get("PLMX_TRANSFORMERS4")
  if not folder:
    missing("needs PyTorch and transformers 4.41.2: set PLMX_TRANSFORMERS4")
  done = python(*arguments, env={"PYTHONPATH": folder})
  assert done.returncode == 0, done.stderr
  return done.stdout


def train_at_full_speed(experiment, workdir, settings):
  """The main job's result, from a process with one device and the compiler's optimisations on."""
  flags = [f"--config.{key}={value}" for key, value in settings.items()]
  optimising = os.environ.get("XLA_FLAGS", "").replace("level=0", "level=1")
  env = {"XLA_FLAGS": optimising, "JAX_NUM_CPU_DEVICES": "1"}
  done = python("-m", "plmx.main", "--config", experiment, "--workdir", workdir, *flags, env=env)
  assert done.returncode == 0, done.stderr
  return json.loads(done.stdout)


def command(capsys, *arguments):
  """Runs `plmx ...`, or the main job if the first argument is a flag: (status, results, log)."""
  arguments = [str(argument) for argument in arguments]
  capsys.readouterr()
  status = (main.main if arguments[0].startswith("--") else cli.main)(arguments)
  out, err = capsys.readouterr()
  return status, [json.loads(line) for line in out.splitlines()], err


@contextlib.contextmanager
def working_in_a_copy_of(source, name="."):
  """Makes a new folder the current one. It is outside /tmp, which a launch would refuse."""
  with tempfile.TemporaryDirectory(prefix=".plmx-test-", dir=Path.home()) as folder:
    shutil.copytree(source, Path(folder, name), symlinks=True, dirs_exist_ok=True)
    with contextlib.chdir(folder):
      yield Path(folder)


def write_jsonl(path, records):
  path.write_text("".join(json.dumps(record) + "\n" for record in records))
  return path


def prepare_toy_corpus(folder):
  """Words w0, w1, ... in order, each used once. Every third has two pieces: `w3x`."""
  rng, words = np.random.default_rng(0), [f"w{n}" for n in range(TOY_WORDS)]
  (folder / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, "##x", *words]) + "\n")
  spelt = iter(word + "x" * (n % 3 == 0) for n, word in enumerate(words))
  sentences = []
  while sentence := [word for _, word in zip(range(rng.integers(3, 9)), spelt, strict=False)]:
    sentences.append(" ".join(sentence))
  documents = [
    {"id": f"d{start}", "text": "\n".join(sentences[start : start + 9])}
    for start in range(0, len(sentences), 9)
  ]
  source = write_jsonl(folder / "toy.jsonl", documents)
  prepare([source], folder / "corpus", tokenizer=load_tokenizer(folder / "vocab.txt"))
  return folder / "corpus"


def small_config(corpus, experiment="nezha_tiny", **changes):
  """One narrow layer on one device. Write a dotted key with `__`."""
  config = plmx.get_config(experiment)
  small = {
    "data.path": str(corpus),
    "data.seq_len": 24,
    "data.eval_fraction": 0.1,
    "model.num_layers": 1,
    "model.hidden_size": 16,
    "model.mlp_size": 32,
    "mesh.data": 1,
    "batch_size": 8,
    "microbatch_size": ONE_PASS,
    "steps": 4,
    "log_every": 1,
  }
  return changed(changed(config, **small), **changes)


def changed(config, **changes):
  config = copy.deepcopy(config)
  config.update_from_flattened_dict({k.replace("__", "."): v for k, v in changes.items()})
  return config


def history(workdir, key=None):
  """The lines of metrics.jsonl, or one key's values."""
  lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
  return [line[key] for line in lines if key in line] if key else lines


def free_port():
  with socket.create_server(("127.0.0.1", 0)) as server:
    return server.getsockname()[1]


CLOCKED = {
  "sequences_per_second",
  "tokens_per_second",
  "input_wait_fraction",
  "mfu",
  "step_seconds",
}


def without_clocks(workdir):
  return [{k: v for k, v in line.items() if k not in CLOCKED} for line in history(workdir)]


def flip_a_bit(path, where=0.5):
  content = bytearray(path.read_bytes())
  content[int(where * len(content))] ^= 4
  path.write_bytes(content)


def take_steps(trainer, state, frozen, steps):
  """The state after these steps, and the metrics of each."""
  history = []
  for inputs in trainer.prefetch(steps):
    state, metrics = trainer.step(state, frozen, inputs)
    history.append({name: value.item() for name, value in metrics.items()})
  return state, history
