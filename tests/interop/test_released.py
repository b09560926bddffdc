"""Released checkpoints, against transformers and sentence-transformers."""

import json
import lzma

import numpy as np
import pytest

import plmx
from tests import support

BERT, MINILM = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
MODERNBERT, MPNET = "answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"
# With the lengths at which windows and distances begin to matter.
LONG = {
  MODERNBERT: (150, 500, 2048),
  MPNET: (150, 500),
  "distilbert/distilbert-base-uncased": (150, 500),
}
MODELS = [BERT, "google-bert/bert-base-chinese", "FacebookAI/roberta-base", MINILM]


def _text(path):
  return lzma.decompress(path.read_bytes()).decode()


def sts_sentences(data):
  paths = [data / "tasks/glue/STS-B/dev.tsv.xz", *(data / "tasks/senteval/STS").glob("STSB*/*")]
  lines = [line for path in paths for line in _text(path).split("\n")]
  cells = dict.fromkeys(cell for line in lines for cell in line.split("\t"))
  return sorted(cells, key=lambda cell: " " not in cell)  # Sentences first, then scores and ids.


def cmrc_texts(data):
  def strings(value):
    if isinstance(value, dict | list):
      for item in value.values() if isinstance(value, dict) else value:
        yield from strings(item)
    elif isinstance(value, str):
      yield value

  paths = sorted((data / "tasks/cmrc2018").glob("*.json.xz"))
  return list(dict.fromkeys(text for path in paths for text in strings(json.loads(_text(path)))))


@pytest.fixture(scope="module")
def texts(real_data):
  return sts_sentences(real_data), cmrc_texts(real_data)[::20]  # All of it takes a minute.


@pytest.fixture(scope="module", params=MODELS)
def name_and_model(request):
  return request.param, plmx.load(support.hub_model(request.param))


def test_ids_and_states_equal_those_of_transformers(name_and_model, texts):
  (name, model), (english, chinese) = name_and_model, texts
  torch, transformers = support.need("torch"), support.need("transformers")
  tokenizer = transformers.AutoTokenizer.from_pretrained(name)
  assert len(english) > 15_000 and len(chinese) > 800
  assert model.tokenize(english + chinese) == tokenizer(english + chinese)["input_ids"]

  first, second = [english[0], chinese[-1][:8], english[9][:40]], [english[1], english[2], "x"]
  batch = tokenizer(first, second, padding=True, return_tensors="pt")
  with torch.no_grad():
    want = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state.numpy()
  got = model.hidden_states(**{key: value.numpy() for key, value in batch.items()})
  assert got.dtype == np.float32
  np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)


def states_of(theirs, ids, mask):
  with support.need("torch").no_grad():
    return theirs(ids, mask).last_hidden_state.numpy()[mask.bool()]


@pytest.mark.parametrize("name", LONG)
def test_long_padded_rows_equal_those_of_transformers(name, texts):
  support.need("torch")
  transformers = support.need("transformers")
  model, sentences = plmx.load(support.hub_model(name)), texts[0][:3000] + texts[1]
  tokenizer, theirs = (
    auto.from_pretrained(name) for auto in (transformers.AutoTokenizer, transformers.AutoModel)
  )
  assert model.tokenize(sentences) == tokenizer(sentences)["input_ids"]
  pair = model.saved.tokenizer.backend.encode(*sentences[:2])
  assert pair.ids == tokenizer(*sentences[:2])["input_ids"]
  for length in LONG[name]:
    rows = [" ".join(sentences[:400]), " ".join(sentences[400 : 400 + length // 20])]
    rows = rows[:1] if length > 512 else rows
    batch = tokenizer(rows, padding=True, truncation=True, max_length=length, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert ids.shape[1] == length and (length > 512 or not mask.all())
    got = model.hidden_states(ids.numpy(), mask.numpy())[mask.bool()]
    want = states_of(theirs.float(), ids, mask)
    largest = np.abs(want).max()
    is_near = np.abs(got - want).max(1) <= 1e-4 * largest
    if not is_near.all():
      # At a rare token ModernBERT magnifies rounding a thousandfold, so float32 has no one answer.
      is_stable = np.abs(want - states_of(theirs.double(), ids, mask)).max(1) < 2e-5 * largest
      assert is_stable.mean() > 0.99 and is_near[is_stable].all()


@pytest.mark.parametrize("name_and_model", [BERT], indirect=True)
def test_bert_knows_the_capital_of_france(name_and_model):
  best = name_and_model[1].fill_mask("The capital of France is [MASK].")[0]
  assert (best["token"], best["id"], round(best["score"], 4)) == ("paris", 3000, 0.4168)


def test_an_embedding_model_goes_in_and_out_of_sentence_transformers(texts, tmp_path, capsys):
  load = support.need("sentence_transformers").SentenceTransformer
  sentences = [*texts[0][:3], " ".join(texts[0][:60])]  # The last is beyond its 256 tokens.
  want = load(support.hub_model(MINILM), device="cpu").encode(sentences)
  model = plmx.load(MINILM)
  np.testing.assert_allclose(model.embed(sentences), want, atol=1e-6)
  assert "1 of 4 texts are longer than the model's 256 tokens" in capsys.readouterr().err
  model.export(tmp_path, "hf")
  np.testing.assert_array_equal(load(str(tmp_path), device="cpu").encode(sentences), want)
