"""What a finished run says of itself: in its report, and in the card of its export."""

import re

import pytest

import plmx
from tests import support
from tests.tasks.finetuning import toys


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
  """A run from pretrained weights, on files whose names hold markup, and its result."""
  folder = tmp_path_factory.mktemp("results") / "<i>"
  plmx.run(toys.config("classify", folder, steps=1), folder / "base")
  config = toys.config("classify", folder, init_from=str(folder / "base"), eval_every=20)
  config.keep_every = 30
  config.data.test_path = str(
    support.write_jsonl(folder / "test.jsonl", toys.records("classify", 21, seed=2))
  )
  return folder / "run", plmx.run(config, folder / "run")


def test_the_report_leads_with_the_score_before_and_after(finished):
  run, result = finished
  page = (run / "report.html").read_text()
  first_screen = page[: page.index("<img")]
  before = support.history(run, "eval/accuracy")[0]
  assert before < 0.8 and f"{before:.3f} → {result['eval/accuracy']:.3f}" in first_screen
  for words in ("&lt;i&gt;/train.jsonl", "80 steps of 16 rows", "tokens/s", "test accuracy"):
    assert words in first_screen
  assert "<i>" not in page and "grad_norm" not in page[: page.index("<details>")]


def test_the_hub_reads_the_scores_from_the_card_which_shows_no_folder(finished, tmp_path):
  run, result = finished
  plmx.load(run).export(tmp_path, "hf")
  card = support.need("huggingface_hub").ModelCard.load(tmp_path / "README.md")
  scores = {(r.dataset_name, r.metric_type): r.metric_value for r in card.data.eval_results}
  assert scores["dev.jsonl", "accuracy"] == round(result["eval/accuracy"], 4)
  assert scores["test.jsonl", "macro_f1"] == round(result["test/macro_f1"], 4)
  assert card.data.pipeline_tag == "text-classification" and card.data.base_model is None
  assert re.search(r"Data \| train.jsonl \(150 rows\).*learning_rate \| 0.02", card.text, re.S)
  assert run.parents[1].name not in card.content


def test_the_card_of_other_weights_than_the_best_claims_no_scores(finished, tmp_path):
  plmx.load(finished[0] / "checkpoints/30").export(tmp_path, "hf")
  assert "eval/" not in (tmp_path / "README.md").read_text()
