"""`--task masked_lm`, in `plmx evaluate` and `plmx predict`."""

import numpy as np
import pytest

from plmx.data_pipelines.documents import Document
from plmx.inference import masked_lm
from plmx.inference.model import Model
from plmx.interop.export import export
from tests import support
from tests.interop import toys

RNG = np.random.default_rng(0)
WORDS = ["a", "b", "ab", "cab", "dead", "ace", "fig", "zzz"]  # The last is unknown to WordPiece.
TEXTS = [" ".join(RNG.choice(WORDS, count)) for count in RNG.integers(1, 7, 60)]


def with_masks(text):
  """Each word with whether it is masked."""
  starts = masked_lm.masked_words(text)[:, 0]
  offsets = np.cumsum([0, *(len(word) + 1 for word in text.split())])
  return [(word, at in starts) for word, at in zip(text.split(), offsets, strict=False)]


def test_the_scores_equal_a_text_at_a_time_in_transformers(tmp_path, capsys):
  torch, transformers = support.need("torch"), support.need("transformers")
  export(toys.model(toys.HEADS["masked_lm"]), "hf", tmp_path / "model")
  model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model")
  tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
  losses, rights, characters = [], [], 0
  for text in set(TEXTS):
    words = [(word, is_masked and word != "zzz") for word, is_masked in with_masks(text)]
    encoded = tokenizer([word for word, _ in words], is_split_into_words=True, return_tensors="pt")
    is_masked = torch.tensor([n is not None and words[n][1] for n in encoded.word_ids()])
    ids = encoded.input_ids[0]
    with torch.no_grad():
      logits = model(ids.masked_fill(is_masked, tokenizer.mask_token_id)[None]).logits[0]
    losses += torch.nn.functional.cross_entropy(logits, ids, reduction="none")[is_masked].tolist()
    rights += (logits.argmax(-1) == ids)[is_masked].tolist()
    characters += sum(len(word) for word, is_masked in words if is_masked)

  data = support.write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
  flags = "--task=masked_lm", "--data", data, "--report", tmp_path / "r.html"
  _, (scores,), _ = support.command(capsys, "evaluate", tmp_path / "model", *flags)
  assert scores["masked_tokens"] == len(losses) > 30 and 0.02 < scores["unknown_tokens"] < 0.1
  assert scores["mlm_loss"] == pytest.approx(np.mean(losses), abs=1e-5)
  assert scores["mlm_accuracy"] == pytest.approx(np.mean(rights))
  assert scores["loss_per_character"] == pytest.approx(sum(losses) / characters, abs=1e-5)
  assert (tmp_path / "r.html").read_text().count("<mark>") == min(50, rights.count(False))


@pytest.mark.parametrize(
  "head, settings",
  [
    ("masked_lm", {"tokenizer": toys.roberta_like("bpe"), "position_offset": 2}),
    ("permutation_lm", {"encoder": "xlnet"}),
  ],
)
def test_any_vocabulary_fills_the_same_words_and_long_texts_lose_none(head, settings):
  model = Model(toys.model(toys.Head(head), **settings))
  text = " ".join(word for text in TEXTS for word in text.split() if word != "zzz")
  scores, _ = masked_lm.score(model, [Document("long", text)], 24, "text")
  characters = scores["mlm_loss"] * scores["masked_tokens"] / scores["loss_per_character"]
  assert characters == pytest.approx(sum(len(word) for word, on in with_masks(text) if on))
  assert 2 < scores["mlm_loss"] < 6


def test_a_word_is_a_character_where_a_script_has_no_spaces():
  text = "北京 서울에서 naïve, हिन्दी " * 400
  words = [text[start:stop] for start, stop in masked_lm.masked_words(text)]
  assert set(words) == {"北", "京", "서울에서", "naïve", ",", "हिन्दी"}
  assert len(words) == pytest.approx(0.15 * 6 * 400, rel=0.15)


@pytest.mark.parametrize(
  "head, text, flags, words",
  [
    ("sequence", "a b c", [], "has no head over the vocabulary"),
    ("masked_lm", "", [], "too little text"),
    ("masked_lm", "北京 서울", [], "are unknown"),
    ("masked_lm", "a b c", ["--seq_len=64"], "ends at 32"),
    ("masked_lm", "a b c", ["--units=words"], "means nothing to masked_lm"),
  ],
)
def test_a_mistake_is_named(head, text, flags, words, tmp_path, capsys):
  export(toys.model(toys.HEADS[head]), "orbax", tmp_path / "model")
  (tmp_path / "text.txt").write_text(text)
  flags = "--task=masked_lm", "--data", tmp_path / "text.txt", *flags
  status, _, log = support.command(capsys, "evaluate", tmp_path / "model", *flags)
  assert status == 2 and words in log


def test_predict_fills_each_mask_as_transformers_does(tmp_path, capsys):
  torch, transformers = support.need("torch"), support.need("transformers")
  export(toys.model(toys.HEADS["masked_lm"]), "hf", tmp_path / "model")
  model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model")
  tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
  texts = ["a, [MASK] cab", "fig ace", "[MASK] dead [MASK]"]
  (tmp_path / "texts.txt").write_text("\n".join(texts))
  flags = "--task=masked_lm", "--data", tmp_path / "texts.txt"
  _, results, _ = support.command(capsys, "predict", tmp_path / "model", *flags)
  assert [result["line"] for result in results] == [1, 2, 3]
  for text, result in zip(texts, results, strict=True):
    ids = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
      best = model(ids).logits[ids == tokenizer.mask_token_id].softmax(-1).topk(5)
    assert np.reshape(result["scores"], (-1, 5)) == pytest.approx(best.values.numpy(), abs=1e-4)
    for token in tokenizer.convert_ids_to_tokens(best.indices[:, 0].tolist()):
      text = text.replace("[MASK]", token, 1)
    assert result["filled"] == text
