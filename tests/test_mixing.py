import itertools
import json
import os

import numpy as np
import pytest

import plmx
from plmx.models.config import ENCODERS
from plmx.train.trainer import make_task
from tests import ernie_toys, support
from tests.tasks.finetuning import toys as finetuning_toys
from tests.tasks.test_contrastive import THINGS
from tests.tasks.test_contrastive import config_of as promcse_config

TASK_WORDS = [
  w for w in (*finetuning_toys.COLOURS, *finetuning_toys.OTHERS) if w not in ernie_toys.WORDS
]
PAIR_WORDS = [*THINGS, "a", "the", "of", "is", "so", "very"]
GRID = {
  "model.encoder": ENCODERS,
  "task.objective": ("masked", "permutation"),
  "data.masking": ("token", "whole_word", "span", "entity"),
  "data.pairs": ("none", "next_sentence", "linked"),
  "model.entities.layout": ("off", "released"),
  "model.prompts.layout": ("off", "deep"),
}


def clashes(encoder, objective, masking, pairs, entities, prompts):
  """The settings that a refusal may name."""
  rules = {
    "model.entities": encoder in ("xlnet", "deberta") and entities != "off",
    "model.prompts": encoder == "xlnet" and prompts != "off",
    "model.encoder": objective == "permutation" and encoder != "xlnet",
    "data.pairs": objective == "permutation" and pairs != "next_sentence",
  }
  return [key for key, applies in rules.items() if applies]


def test_every_mix_makes_batches_or_is_refused_by_name(tmp_path):
  base = ernie_toys.pretraining(tmp_path, model__num_token_types=3, data__check_pairs=False)
  ernie_toys.write_vocabulary(tmp_path, "<eod>")
  for values in itertools.product(*GRID.values()):
    config = support.changed(base, **dict(zip(GRID, values, strict=True)))
    if named := clashes(*values):
      with pytest.raises(plmx.Error, match="|".join(named)):
        make_task(config)
    else:
      assert make_task(config)[0].batch(0, np.arange(8))["is_target"].any(), values


# Every value of every part, and each optional part with and without the other.
WALKED = [
  ("bert", "masked", "span", "none", "released", "deep"),
  ("nezha", "masked", "entity", "linked", "off", "deep"),
  ("xlnet", "masked", "whole_word", "linked", "off", "off"),
  ("xlnet", "permutation", "entity", "next_sentence", "off", "off"),
  ("modernbert", "masked", "whole_word", "linked", "released", "deep"),
  ("mpnet", "masked", "token", "none", "off", "deep"),
  ("deberta", "masked", "whole_word", "linked", "off", "deep"),
  ("sinusoid", "masked", "token", "next_sentence", "off", "off"),
  ("learned_relative", "masked", "whole_word", "none", "released", "off"),
]
if os.environ.get("PLMX_TEST_EVERY_MIX"):
  WALKED = [values for values in itertools.product(*GRID.values()) if not clashes(*values)]


@pytest.mark.parametrize("values", WALKED, ids="-".join)
def test_a_mix_trains_resumes_fine_tunes_and_exports(values, tmp_path):
  settings = dict(zip(GRID, values, strict=True)) | {"model.prompts.length": 2, "steps": 2}
  if settings["model.entities.layout"] == "off":  # Entities have two kinds of layer.
    settings["model.num_layers"] = 1
  config = ernie_toys.pretraining(tmp_path, model__num_token_types=3, data__eval_rows=8, **settings)
  ernie_toys.write_vocabulary(tmp_path, "<eod>", *TASK_WORDS)
  plmx.run(support.changed(config, stop_at_step=1), tmp_path / "run")
  assert np.isfinite(plmx.run(config, tmp_path / "run")["eval/loss"])
  assert [line["step"] for line in support.history(tmp_path / "run")] == [1, 2]
  tuning = finetuning_toys.config("classify", tmp_path, init_from=str(tmp_path / "run"), steps=1)
  plmx.run(tuning, tmp_path / "tuned")
  tuned = plmx.load(tmp_path / "tuned")
  tuned.export(tmp_path / "export", "orbax" if values[0] == "xlnet" else "hf")
  found = plmx.load(tmp_path / "export").config
  parts = (part.layout if part else "off" for part in (found.entities, found.prompts))
  assert (found.encoder, *parts) == (values[0], *values[-2:])


def test_the_shipped_mix_resumes_takes_promcse_on_top_and_exports(tmp_path):
  shipped, run = plmx.get_config("mixed_tiny"), tmp_path / "run"
  config = ernie_toys.pretraining(tmp_path, **{key: shipped[key] for key in GRID})
  ernie_toys.write_vocabulary(
    tmp_path, *(word for word in PAIR_WORDS if word not in ernie_toys.WORDS)
  )
  plmx.run(support.changed(config, stop_at_step=2), run)
  assert {"eval/mlm_loss", "eval/pair_recall_linked", "eval/entity_loss"} < plmx.run(
    config, run
  ).keys()
  assert "eval/spearman" in plmx.run(promcse_config(tmp_path, init_from=str(run)), tmp_path / "top")
  model = plmx.load(tmp_path / "top")
  assert (model.config.encoder, model.config.prompt_length) == ("nezha", 2)
  assert model.export(tmp_path / "export", "orbax")["largest_difference"] == 0


def test_methods_are_compared_at_one_budget_of_real_tokens(toy_corpus, tmp_path, capsys):
  records = [{"text": f"w{n} w{n + 1}", "label": finetuning_toys.COLOURS[n % 3]} for n in range(60)]
  data = support.write_jsonl(tmp_path / "colours.jsonl", records)
  small = {"model.num_layers": 1, "model.hidden_size": 16, "mesh.data": 1, "batch_size": 4}
  small |= {"model.dropout": 0, "model.attention_dropout": 0}  # Quicker to compile.
  small |= {"microbatch_size": support.ONE_PASS}
  flags = [f"--config.{key}={value}" for key, value in small.items()]
  flags += ["--tokens=3000", f"--task=finetune:classify={data}", "--seeds=2", "--price=2"]
  flags += [
    "--then.steps=2",
    "--then.mesh.data=1",
    "--then.data.buckets=1",
    f"--then.microbatch_size={support.ONE_PASS}",
    f"--workdir={tmp_path}",
  ]
  command = ["compare", "--config", "bert_tiny", "nezha_tiny", *flags]
  status, results, log = support.command(capsys, *command, f"--config.data.path={toy_corpus}")
  assert status == 0, log
  for name, figures in results[0]["methods"].items():
    task = make_task(support.small_config(toy_corpus, name, data__seq_len=128, batch_size=4))[0]
    steps = json.loads((tmp_path / name / "start/config.json").read_text())["steps"]
    read = sum(task.batch(step, np.arange(4))["segment_ids"].sum() for step in range(steps))
    assert read == pytest.approx(3000, rel=0.1) and figures["cost"] == 2 * figures["hours"]
    assert len(list((tmp_path / name).glob("finetune_classify_colours/seed_*/result.json"))) == 2
  assert "finetune_classify_colours, eval/accuracy" in (tmp_path / "report.html").read_text()
  raw = f"--config.data.path={toy_corpus.parent / 'toy.jsonl'}"
  status, _, log = support.command(capsys, *command[:3], "xlnet_tiny", *flags, raw)
  assert status == 2 and "another vocabulary" in log
