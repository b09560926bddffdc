"""Data that a program holds gives what the same data in a file does."""

import numpy as np
import pytest

import plmx
from plmx.data import in_memory
from plmx.train.trainer import make_task
from tests import support
from tests.tasks.finetuning import toys

RECORDS = toys.records("classify", 150)


def frame(records):
  return support.need("pandas").DataFrame(records, index=np.arange(len(records))[::-1] * 2)


def dataset(records):
  """Shuffled and back, so that its rows are not those of its table."""
  data = support.need("datasets").Dataset.from_list(records[::-1]).class_encode_column("label")
  return data.select(list(reversed(range(len(records)))))


def first_batch(config):
  task = make_task(config)[0]
  return task.describe(task.batch(0, np.arange(8)))


@pytest.mark.parametrize("hold", [list, frame, dataset])
def test_a_tasks_examples(hold, tmp_path):
  config = toys.config("classify", tmp_path)
  want = first_batch(config)
  config.data.path = held = hold(RECORDS)
  assert first_batch(config) == want and config.data.path is held


@pytest.mark.parametrize("hold", [lambda records: [r["text"] for r in records], frame])
def test_a_corpus(hold, tmp_path):
  records = [{"text": f"{r['text']} {n}.\n첫 줄 {n}"} for n, r in enumerate(RECORDS)]
  config = support.small_config(support.write_jsonl(tmp_path / "text.jsonl", records))
  want = [row["text"] for row in first_batch(config)]
  config.data.path = hold(records)
  assert [row["text"] for row in first_batch(config)] == want


@pytest.mark.parametrize(
  "value, is_data",
  [
    (["wiki.jsonl", "no/such/folder"], False),
    (["docs", "mistyped"], False),
    (["维基 1"] * 500, False),
    (["今天很好。", "明天也好"], True),
    (["docs", "A text.", "Another/one"], True),
  ],
)
def test_a_list_of_paths_stays_one_even_if_mistyped(value, is_data, monkeypatch, tmp_path):
  monkeypatch.chdir(tmp_path)
  for name in ("docs", "维基 1"):
    (tmp_path / name).mkdir()
  assert in_memory.is_in_memory(value) == is_data


@pytest.mark.parametrize(
  "data, words", [(["a b", None], "item 1 is None"), ({1, 2}, "holds a set")]
)
def test_anything_else_is_refused(data, words, tmp_path):
  config = support.small_config(tmp_path)
  config.data.path = data
  with pytest.raises(plmx.Error, match=words):
    plmx.run(config, tmp_path)
