import jax
import numpy as np
import pytest

import plmx
from plmx.tasks import kinds
from plmx.tasks.finetuning import cache, sample
from plmx.train.trainer import make_task
from tests import support
from tests.tasks.finetuning import toys

HIT = "were prepared before"
SAMPLES = {
  "rerank": sample.queries,
  "entity_typing": sample.typed_mentions,
  "relation": sample.relations,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
  monkeypatch.setenv("PLMX_CACHE", str(tmp_path / "cache"))
  return tmp_path / "cache/tasks"


def started(config, capsys):
  """The task, whether it came from the cache, and its other messages."""
  task, lines = make_task(config)[0], capsys.readouterr().err.splitlines()
  return task, any(HIT in line for line in lines), sorted(x for x in lines if HIT not in x)


def seen_by_a_run(task):
  rows, scored = np.arange(task.config.batch_size), task.for_test() or task
  arrays = [task.batch(0, rows), task.batch(9, rows), scored.eval_batch(np.arange(2))]
  leaves, structure = jax.tree.flatten(arrays)
  examples = [vars(example) for example in scored._scored.examples]
  about = task.fingerprints(), task.head, task.config.to_dict(), task.tokenizer.fingerprint
  return structure, [(x.dtype, x.tolist()) for x in leaves], examples, about


@pytest.mark.parametrize("kind", kinds.FINE_TUNING)
def test_every_kind_gets_the_same_rows_examples_and_messages_again(tmp_path, capsys, kind):
  changes = {"data.test_fraction": 0.3, "data.seq_len": 24 if kind in SAMPLES else 10}
  config = toys.config("classify" if kind in SAMPLES else kind, tmp_path, **changes)
  if kind in SAMPLES:
    path = support.write_jsonl(tmp_path / "train.jsonl", SAMPLES[kind]()[:60])
    config = support.changed(
      plmx.get_config("finetune"), task__kind=kind, data__path=str(path), **changes
    )
  (first, was_cached, said), (again, is_cached, repeated) = (started(config, capsys) for _ in "ab")
  assert (was_cached, is_cached) == (False, True) and said == repeated
  assert seen_by_a_run(first) == seen_by_a_run(again)


def test_whatever_changes_the_rows_misses_and_a_sweep_hits(tmp_path, capsys, monkeypatch):
  vocabulary = tmp_path / "vocab.txt"
  vocabulary.write_text(
    "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *toys.COLOURS, *toys.OTHERS])
  )
  config = toys.config("classify", tmp_path, data__tokenizer=str(vocabulary))

  def hits(**changes):
    return started(support.changed(config, **changes), capsys)[1]

  assert not hits() and hits(seed=7, optimizer__learning_rate=0.5, batch_size=8, epochs=1)
  assert not hits(data__seq_len=8) and not hits(data__train_fraction=0.5)
  for path in (tmp_path / "train.jsonl", tmp_path / "dev.jsonl", vocabulary):
    path.write_text(path.read_text().replace("cat", "cow"))  # Of the same size.
    assert not hits() and hits()
  code = cache._code()
  monkeypatch.setattr(cache, "_code", lambda: ["edited", *code[1:]])
  assert not hits()


def test_a_damaged_or_pickled_entry_is_made_again(tmp_path, capsys, folder):
  class Trap:
    def __reduce__(self):
      return open, (str(tmp_path / "sprung"), "w")

  config = toys.config("classify", tmp_path)
  want = seen_by_a_run(started(config, capsys)[0])
  (entry,) = folder.glob("*.npz")
  for damage in (support.flip_a_bit, lambda path: np.savez(path, record=np.array([Trap()]))):
    damage(entry)
    task, is_cached, _ = started(config, capsys)
    assert not is_cached and seen_by_a_run(task) == want
  assert started(config, capsys)[1] and not (tmp_path / "sprung").exists()
