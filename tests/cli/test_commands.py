import pkgutil

import pytest

import plmx
from plmx import experiments
from plmx.config.flags import apply_flags
from plmx.config.validation import validate
from plmx.train import trainer
from tests import support

SMALL = [
  *("--config.model.num_layers=1", "--config.model.hidden_size=16", "--config.mesh.data=1"),
  *("--config.data.seq_len=24", "--config.batch_size=8", "--config.steps=3"),
]


def test_the_main_job_prints_its_plan_and_its_result(toy_corpus, tmp_path, capsys, monkeypatch):
  monkeypatch.chdir(tmp_path)
  status, (result,), log = support.command(
    capsys, "--config", "experiments/bert_tiny.py", *SMALL, f"--config.data.path={toy_corpus}"
  )
  assert status == 0 and result["step"] == 3 and (tmp_path / "runs/bert_tiny/result.json").exists()
  for words in ("Training a new bert", "passes over", "will take about", "tokens/s", "Next: "):
    assert words in log
  assert "kernel" not in log.lower() and "Attention" not in log


def test_bench_reports_speed_and_memory(toy_corpus, capsys):
  path = f"--config.data.path={toy_corpus}"
  _, (result,), _ = support.command(capsys, "bench", "--config=nezha_tiny", *SMALL, path)
  keys = ("sequences_per_second", "mfu", "peak_memory_gib", "compile_seconds")
  assert all(result[key] > 0 for key in keys) and result["attention"] == "xla"


def test_inspect_shows_masks_and_says_that_it_is_on_the_sample(capsys):
  _, rows, log = support.command(capsys, "inspect", "--config", "nezha_large", "--rows", 3)
  assert len(rows) == 3 and all(row["text"].count("→") == row["predicted"] > 0 for row in rows)
  assert "BUILT-IN SAMPLE" in log and "batch_size shrinks" in log


def test_help_imports_nothing_heavy():
  done = support.python("-X", "importtime", "-m", "plmx", "--help")
  assert "prepare" in done.stdout and "numpy" not in done.stderr


@pytest.mark.parametrize("name", [m.name for m in pkgutil.iter_modules(experiments.__path__)])
def test_shipped_experiments_are_valid_and_locked(name):
  config = plmx.get_config(name)
  validate(config)
  with pytest.raises(AttributeError):
    config.stepz = 1


def test_flags_in_every_spelling():
  config = plmx.get_config("nezha_large")
  flags = "--config.steps 1e5 --config.deterministic --config.optimizer.warmup_fraction=.5"
  apply_flags(config, flags.split())
  assert (config.steps, config.deterministic) == (100_000, True)
  assert (config.optimizer.warmup_fraction, config.optimizer.warmup_steps) == (0.5, None)


FILES = {
  "empty.txt": "",
  "broken.jsonl": '{"text": "w1"}\n{"text": \n',
  "two.txt": "w1\nw2\n\nw4\nw5\n",
  "three.txt": "w1\nw2\n\nw4\nw5\n\nw7\nw8\n",
  "single.txt": "".join(f"w{n}\n" for n in range(50)),
  "foreign.txt": "".join(f"文{n}\n字\n\n" for n in range(50)),
  "vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n",
  "typo.py": "import plmx\ndef get_config():\n  plmx.get_config('bert_tiny').stepz = 1\n",
}


@pytest.mark.parametrize(
  "flags, words",
  [
    ("--config.model.num_layer=2", "Did you mean model.num_layers?"),
    ("--config.learning_rate=2", "Did you mean optimizer.learning_rate?"),
    ("--config.steps=many", "needs a whole number"),
    ("--config.model.dropout=1", "model.dropout is 1.0"),
    ("--config.data.masking=word", "data.masking is 'word'"),
    ("--config=typo.py", "typo.py, line 3"),
    ("--config=nezha_tony", "Did you mean nezha_tiny?"),
    ("--config.data.path=nowhere", "nowhere does not exist"),
    ("--config.data.path=empty.txt", "empty.txt is empty"),
    ("--config.data.path=broken.jsonl", "broken.jsonl, line 2"),
    ("--config.data.path=two.txt", "too few documents"),
    ("--config.data.path=three.txt", "too few documents"),
    ("--config.data.path=single.txt", "is a single sentence"),
    ("--config.data.path=foreign.txt", "The vocabulary does not fit foreign.txt"),
    ("--config.data.tokenizer=vocab.txt", "was prepared with a vocabulary"),
    ("--config.model.vocab_size=100", "model.vocab_size is 100"),
    ("--config.data.seq_len=513", "the position table ends at 512"),
    ("--config.batch_size=6", "4 devices cannot share"),
    ("--config.microbatch_size=3", "does not divide"),
    ("--config.mesh.fsdp=3", "does not fit the 4 device"),
    ("--workdir=.", "neither a run folder nor empty"),
  ],
)
def test_mistakes_get_status_2_before_compiling(
  toy_corpus, tmp_path, capsys, monkeypatch, flags, words
):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(trainer.Trainer, "__init__", lambda *_: pytest.fail("It began to compile."))
  for name, text in FILES.items():
    (tmp_path / name).write_text(text)
  data = [f"--config.data.{key}={toy_corpus}" for key in ("path", "tokenizer")]
  status, results, log = support.command(capsys, "--config=bert_tiny", *data, flags)
  assert (status, results) == (2, []) and words in log and "Traceback" not in log
  assert not (tmp_path / "runs").exists()
