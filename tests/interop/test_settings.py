"""Each setting of a tokenizer or an embedder, beside transformers and sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import tokenizers

import plmx
from plmx.data import hub
from plmx.data.tokenizers.loading import load_tokenizer
from plmx.data.tokenizers.wordpiece import SPECIAL_TOKENS, wordpiece_tokenizer
from plmx.interop.export import export
from plmx.models.pooling import Pooling
from tests import support
from tests.interop import toys

PIECES = [*SPECIAL_TOKENS, *"[]:<>a", "東京", "東", "京", "Paris", "paris", "café", "cafe", "Café"]
PIECES += ["E1", "e1", "sep", "[E1]", "[X]", "query", "text", "##a"]
TEXTS = ["Paris Café 東京 zzz", "[E1] paris [e1]a <new>a <NEW> [X]", " a" * 20 + " cafe Paris", ""]
TEXTS += ["In 1999, ``Zoë''  said\tthat ＡＢ was a" + "a" * 120]
NEW = len(PIECES)
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING = "1_Pooling/config.json"
PROMPTS = {"query": "query: ", "document": "text: "}


def token(content, **flags):
  usual = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
  return {"content": content, **usual, **flags}


def change(folder, changes):
  """Adds settings to each file, or for None removes it."""
  for name, settings in changes.items():
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    if settings is None:
      path.unlink()
    elif isinstance(settings, dict) and path.exists():
      path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    else:
      path.write_text(json.dumps(settings))
  return folder


def modules(*names):
  return [
    {
      "idx": n,
      "name": str(n),
      "path": f"{n}_{name}" if n else "",
      "type": f"sentence_transformers.models.{name}",
    }
    for n, name in enumerate(("Transformer", *names))
  ]


def as_released(model, folder):
  """A cased BERT with both of its vocabulary files, and nothing that only plmx would write."""
  export(model, "hf", folder)
  config = json.loads((folder / "config.json").read_text())
  del config["plmx"]
  (folder / "config.json").write_text(json.dumps(config))
  (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
  (folder / CONFIG).write_text('{"do_lower_case": false}')
  return folder


def cased():
  return wordpiece_tokenizer(PIECES, lowercase=False, strip_accents=False, source="toy")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
  model = toys.model(toys.HEADS["none"], Pooling("mean"), cased())
  return as_released(model, tmp_path_factory.mktemp("embedder") / "model")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
  model = toys.model(toys.Head("sequence", ("score",), "regress"), None, cased())
  return as_released(model, tmp_path_factory.mktemp("classifier") / "model")


def assert_same_ids(ours, folder):
  """Of whole texts, of the same as tasks read them, and of pairs."""
  theirs = support.need("transformers").AutoTokenizer.from_pretrained(folder)
  for text in TEXTS:
    (plain,) = ours.encode_plain([text])
    assert plain.ids == theirs(text, add_special_tokens=False)["input_ids"], text
    pair, wanted = ours.literal_backend.encode(text, "a"), theirs(text, "a")
    assert pair.ids == wanted["input_ids"]
    if type(theirs).__name__ != "XLNetTokenizer":  # Which in transformers 5 forgets its types.
      assert pair.type_ids == wanted.get("token_type_ids", [0] * len(pair))
  assert ours.conventions.cuts_left == (theirs.truncation_side == "left")
  assert ours.special("pad") == theirs.pad_token_id
  assert ours.special("mask") == theirs.mask_token_id


TOKENIZER_CHANGES = [
  {},
  {CONFIG: None},
  {CONFIG: {"do_lower_case": True}},
  {CONFIG: {"do_lower_case": True, "strip_accents": False}},
  {CONFIG: {"strip_accents": True}},
  {CONFIG: {"tokenize_chinese_chars": False}},
  {CONFIG: {"do_basic_tokenize": False, "never_split": ["[E1]"], "padding_side": "left"}},
  {CONFIG: {"truncation_side": "left"}},
  {CONFIG: {"model_input_names": ["input_ids", "attention_mask"]}},
  {CONFIG: {"tokenizer_class": "DistilBertTokenizer"}},
  {CONFIG: {"tokenizer_class": "ElectraTokenizerFast", "do_lower_case": True}},
  {"config.json": {"tokenizer_class": "DistilBertTokenizer"}},
  {CONFIG: {"unk_token": "text", "cls_token": "E1", "sep_token": "sep", "pad_token": "query"}},
  {MAP: {"mask_token": token("query"), "cls_token": "text"}},
  {CONFIG: {"additional_special_tokens": ["[E1]", "<new>"]}},
  {CONFIG: {"additional_special_tokens": ["[E1]"], "split_special_tokens": True}},
  {CONFIG: {"extra_special_tokens": ["[E1]"], "do_lower_case": True}},
  {CONFIG: {"extra_special_tokens": {"entity_token": "[E1]"}, "other_token": "[X]"}},
  {MAP: {"additional_special_tokens": ["[E1]", "<new>"]}},
  {ADDED: {"<new>": NEW}, CONFIG: {"do_lower_case": True}},
  {ADDED: {"<new>": NEW}, CONFIG: {"do_lower_case": True, "additional_special_tokens": ["<new>"]}},
  {CONFIG: {"added_tokens_decoder": {NEW: token("<new>", special=True)}}, ADDED: {"<NEW>": NEW}},
  {CONFIG: {"added_tokens_decoder": {NEW: token("<new>", single_word=True)}}},
  {CONFIG: {"added_tokens_decoder": {NEW: token("<NEW>", normalized=True)}, "do_lower_case": True}},
]


@pytest.mark.parametrize("without", ["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize("changes", TOKENIZER_CHANGES, ids=str)
def test_each_tokenizer_setting_gives_the_ids_of_transformers(embedder, tmp_path, changes, without):
  folder = change(shutil.copytree(embedder, tmp_path / "model"), {without: None, **changes})
  ours = load_tokenizer(folder, has_weights=True)
  assert_same_ids(ours, folder)
  (tmp_path / "run").mkdir()
  ours.save(change(tmp_path / "run", {"model.json": {}}))
  saved = load_tokenizer(tmp_path / "run")
  assert_same_ids(saved, folder)
  assert saved.fingerprint == ours.fingerprint


@pytest.mark.parametrize(
  "model, names, settings",
  [
    ("FacebookAI/roberta-base", ["tokenizer.json"], {"add_prefix_space": True}),
    ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"], {"add_prefix_space": True}),
    ("FacebookAI/roberta-base", ["tokenizer.json"], {"tokenizer_class": "TokenizersBackend"}),
    ("FacebookAI/xlm-roberta-base", ["tokenizer.json"], {"add_prefix_space": False}),
    ("FacebookAI/xlm-roberta-base", ["sentencepiece.bpe.model"], {}),
    ("albert/albert-base-v2", ["tokenizer.json"], {"do_lower_case": False, "keep_accents": True}),
  ],
)
def test_so_do_those_of_other_families(tmp_path, model, names, settings):
  for name in (*names, "config.json"):
    shutil.copy(hub.model_file(support.hub_model(model), name), tmp_path)
  roles = {"pad_token": "<pad>", "mask_token": "[MASK]" if "albert" in model else "<mask>"}
  change(tmp_path, {CONFIG: settings | roles | {"additional_special_tokens": ["[E1]"]}})
  if "albert" in model:
    change(tmp_path, {CONFIG: {"model_input_names": ["input_ids", "token_type_ids"]}})
  assert_same_ids(load_tokenizer(tmp_path, has_weights=True), tmp_path)


@pytest.mark.parametrize("lowercase", [False, True])
def test_and_those_of_xlnet(tmp_path, lowercase):
  from plmx.data_pipelines import vocabulary

  vocabulary.train(TEXTS, kind="unigram").save(tmp_path)
  change(tmp_path, {CONFIG: {"tokenizer_class": "XLNetTokenizer", "do_lower_case": lowercase}})
  assert_same_ids(load_tokenizer(tmp_path, has_weights=True), tmp_path)
  with pytest.raises(plmx.Error, match="keep_accents"):
    load_tokenizer(change(tmp_path, {CONFIG: {"keep_accents": True}}))


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": True, "split_by_punct": True}])
@pytest.mark.parametrize("rules", ["nmt_nfkc", "identity"])
def test_and_those_of_deberta_as_released_and_as_saved_again(tmp_path, rules, settings):
  roles = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(TEXTS[1:] * 9),
    model_prefix=tmp_path / "spm",
    vocab_size=330,
    hard_vocab_limit=False,
    byte_fallback=True,
    normalization_rule_name=rules,
    minloglevel=2,
    **{f"{role}_id": number for number, role in enumerate(roles)},
    **{f"{role}_piece": piece for role, piece in roles.items()},
  )
  settings = {"do_lower_case": False, "vocab_type": "spm", **settings}
  change(tmp_path, {CONFIG: settings, "config.json": {"model_type": "deberta-v2"}})
  assert_same_ids(load_tokenizer(tmp_path, has_weights=True), tmp_path)
  theirs = support.need("transformers").AutoTokenizer.from_pretrained(tmp_path)
  theirs.save_pretrained(again := tmp_path / "again")
  assert_same_ids(load_tokenizer(again, has_weights=True), again)


@pytest.mark.parametrize(
  "changes, words",
  [
    ({CONFIG: {"tokenizer_class": "BertJapaneseTokenizer"}}, "BertJapaneseTokenizer"),
    ({"config.json": {"tokenizer_class": "BertweetTokenizer"}}, "BertweetTokenizer"),
    ({CONFIG: {"tokenizer_class": "RobertaTokenizer"}}, "takes a BPE"),
    ({CONFIG: {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}}, "auto_map"),
    ({CONFIG: {"strip_vowels": False}}, "strip_vowels"),
    ({CONFIG: {"do_lower_case": "false"}}, "do_lower_case"),
    ({CONFIG: {"truncation_side": "middle"}}, "truncation_side"),
    ({CONFIG: {"added_tokens_decoder": {NEW: token("<new>", greedy=True)}}}, "greedy"),
    ({ADDED: {"<new>": NEW + 1}}, "'<new>' the id"),
    ({MODEL: {"default_prompt_name": "other"}}, "default_prompt_name"),
    ({MODEL: {"truncate_dim": 0}}, "truncate_dim"),
    ({MODEL: {"quantize": True}}, "quantize"),
    ({MODEL: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
    ({MODEL: {"similarity_fn_name": "maxsim"}}, "maxsim"),
    ({MODEL: {"prompts": PROMPTS}, POOLING: {"include_prompt": False}}, "include_prompt"),
    ({POOLING: {"pooling_mode_max_tokens": True}}, "max_tokens"),
    ({POOLING: {"temperature": 2}}, "temperature"),
    ({TRANSFORMER: {"query_length": 8}}, "query_length"),
    ({TRANSFORMER: {"tokenizer_args": {"do_lower_case": True}}}, "tokenizer_args"),
    ({"modules.json": modules("Pooling", "LayerNorm")}, "LayerNorm"),
    ({"modules.json": [*modules(), {"type": "own.Pooling", "path": "1_Pooling"}]}, "own.Pooling"),
  ],
  ids=str,
)
def test_any_other_setting_is_refused_by_name(embedder, tmp_path, changes, words):
  folder = change(shutil.copytree(embedder, tmp_path / "model"), changes)
  with pytest.raises(plmx.Error, match=words):
    plmx.load(folder).embed(["a"])


def test_markers_stay_whole_and_a_typed_separator_stays_text(embedder, tmp_path):
  folder = shutil.copytree(embedder, tmp_path / "model")
  backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
  backend.add_special_tokens(["[E1]"])
  backend.save(str(folder / "tokenizer.json"))
  model = plmx.load(folder)
  assert model.tokenizer.encode_plain(["[E1] [SEP]"])[0].tokens == ["[E1]", "[", "[UNK]", "]"]
  typed, spelt = (model.embed([text]) for text in ("a [SEP] a", "a [ SEP ] a"))
  np.testing.assert_array_equal(typed, spelt)
  # A run that lists no markers was trained on their spelling.
  change(folder, {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast"}, "model.json": {}})
  assert load_tokenizer(folder).encode_plain(["[E1]"])[0].tokens == ["[", "E1", "]"]


DENSE = {"in_features": toys.WIDTH, "out_features": toys.WIDTH}
CLS = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
NORMALISED = {"modules.json": modules("Pooling", "Normalize")}
EVERYTHING = {
  MODEL: {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 5},
  TRANSFORMER: {"max_seq_length": 9, "do_lower_case": True},
  CONFIG: {"truncation_side": "left", "additional_special_tokens": ["[E1]"]},
  **NORMALISED,
}
EMBEDDER_CHANGES = [
  {POOLING: CLS},
  {POOLING: {"pooling_mode_mean_tokens": False, "include_prompt": False}},
  {POOLING: CLS, "modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": DENSE},
  {MODEL: {"prompts": PROMPTS}, TRANSFORMER: {"max_seq_length": 9}},
  {MODEL: {"prompts": {"query": "query: "}, "default_prompt_name": "query"}},
  {MODEL: {"truncate_dim": 5}, **NORMALISED},
  {TRANSFORMER: {"do_lower_case": True}},
  {TRANSFORMER: None, CONFIG: {"model_max_length": 9}},
  {TRANSFORMER: None, "sentence_roberta_config.json": {"max_seq_length": 9}},
  EVERYTHING,
]


def assert_same_vectors(ours, folder):
  theirs = support.need("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
  for arguments, wanted in [
    ({}, theirs.encode(TEXTS)),
    ({"normalize": True}, theirs.encode(TEXTS, normalize_embeddings=True)),
    ({"prompt_name": "query"}, theirs.encode_query(TEXTS)),
    ({"prompt_name": "document"}, theirs.encode_document(TEXTS)),
  ]:
    np.testing.assert_allclose(ours.embed(TEXTS, **arguments), wanted, atol=1e-5)
  return theirs


@pytest.mark.parametrize("changes", EMBEDDER_CHANGES, ids=str)
def test_each_embedder_setting_gives_the_vectors_of_its_library(embedder, tmp_path, changes):
  folder = change(shutil.copytree(embedder, tmp_path / "model"), changes)
  if (folder / "2_Dense").exists():
    weight = np.random.default_rng(0).normal(0, 0.2, (toys.WIDTH,) * 2).astype(np.float32)
    tensors = {"linear.weight": weight, "linear.bias": weight[0].copy()}
    safetensors.numpy.save_file(tensors, folder / "2_Dense/model.safetensors")
  ours = plmx.load(folder)
  assert_same_vectors(ours, folder).save(str(tmp_path / "newest"), create_model_card=False)
  assert plmx.load(tmp_path / "newest").pooling() == ours.pooling()


def test_every_export_keeps_the_settings(embedder, tmp_path):
  support.need("onnxruntime")
  model = plmx.load(change(shutil.copytree(embedder, tmp_path / "model"), EVERYTHING))
  for kind in ("hf", "orbax", "onnx"):
    model.export(tmp_path / kind, kind)
  assert_same_vectors(model, tmp_path / "hf")
  texts = [*TEXTS, "a [SEP]"]
  wanted = model.embed(texts)
  for kind in ("hf", "orbax"):
    np.testing.assert_array_equal(plmx.load(tmp_path / kind).embed(texts), wanted)
  lines = support.python(tmp_path / "onnx/run.py", *texts).stdout.splitlines()
  np.testing.assert_allclose([json.loads(x)["embedding"] for x in lines], wanted, atol=1e-5)


@pytest.mark.parametrize(
  "kind, prompts, words",
  [("first_last_mean", False, "first_last_mean"), ("cls", True, "trust_remote_code")],
)
def test_the_library_refuses_an_export_that_it_would_get_wrong(tmp_path, kind, prompts, words):
  library, model = (
    support.need("sentence_transformers"),
    toys.model(toys.HEADS["none"], Pooling(kind)),
  )
  if prompts:
    table = np.ones((2, 2, toys.WIDTH), np.float32)
    model.params["encoder"]["prompts"] = {"table": table}
    model = model.changed(prompts={"layout": "deep", "length": 2})
  export(model, "hf", tmp_path / "hf")
  assert plmx.load(tmp_path / "hf").pooling().kind == kind
  with pytest.raises(ValueError, match=words):
    library.SentenceTransformer(str(tmp_path / "hf"), device="cpu")


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_cross_encoder_is_cut_and_scored_as_its_library_does(classifier, tmp_path, capsys, side):
  library, torch = support.need("sentence_transformers"), support.need("torch")
  settings = {"model_max_length": 12, "truncation_side": side, "extra_special_tokens": ["[E1]"]}
  folder = change(shutil.copytree(classifier, tmp_path / "model"), {CONFIG: settings})
  pairs = [(a.strip(), b.strip()) for a in TEXTS[:3] for b in TEXTS[:3]]
  wanted = library.CrossEncoder(str(folder)).predict(pairs, activation_fn=torch.nn.Identity())
  records = [{"sentence1": a, "sentence2": b} for a, b in pairs]
  got = [said["score"] for said in plmx.load(folder).predict(records)]
  np.testing.assert_allclose(got, wanted, atol=1e-5)

  scored = (record | {"score": float(x)} for record, x in zip(records, wanted, strict=True))
  command = ["evaluate", folder, "--data", support.write_jsonl(tmp_path / "sts.jsonl", scored)]
  assert support.command(capsys, *command, "--task=sts")[1][0]["spearman"] == pytest.approx(1)
  as_embedder = support.command(capsys, *command, "--task=sts", "--pooling=mean")[1][0]
  assert as_embedder["spearman"] < 0.9
  status, _, log = support.command(
    capsys, "evaluate", folder, "--task=retrieval", "--data", search_set(tmp_path)
  )
  assert status == 2 and "cross-encoder" in log


def search_set(folder):
  """Each query's answer is the document after it. The first query is a document too."""
  rng = np.random.default_rng(0)
  texts = [" ".join(rng.choice(PIECES[5:], 4)) for _ in range(40)]
  names = ["d0", *(f"q{n}" for n in range(1, 10))]
  queries = [{"_id": name, "text": texts[n]} for n, name in enumerate(names)]
  documents = [{"_id": f"d{n}", "text": texts[n and n + 9]} for n in range(30)]
  support.write_jsonl(folder / "queries.jsonl", queries)
  support.write_jsonl(folder / "corpus.jsonl", documents)
  (folder / "qrels").mkdir()
  lines = "".join(f"{name}\td{n + 1}\t1\n" for n, name in enumerate(names))
  for split in ("dev", "test"):
    (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + lines)
  return folder


def texts_of(path):
  return [json.loads(line)["text"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_a_search_uses_the_models_prompts_and_similarity(embedder, tmp_path, capsys, similarity):
  changes = {MODEL: {"prompts": PROMPTS, "similarity_fn_name": similarity}}
  folder = change(shutil.copytree(embedder, tmp_path / "model"), changes)
  scores = support.command(capsys, "evaluate", folder, "--data", search_set(tmp_path))[1][0]
  theirs = support.need("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
  closeness = theirs.similarity(
    theirs.encode_query(texts_of(tmp_path / "queries.jsonl")),
    theirs.encode_document(texts_of(tmp_path / "corpus.jsonl")),
  ).numpy()
  closeness[0, 0] = -np.inf
  ranks = (closeness >= closeness.diagonal(1)[:, None]).sum(1)
  assert scores["mrr"] == pytest.approx(np.mean(1 / ranks))


@pytest.mark.parametrize("changes", [EVERYTHING, {POOLING: CLS}], ids=["everything", "cls"])
def test_fine_tuning_starts_from_the_embedder_as_it_is(embedder, tmp_path, capsys, changes):
  folder, run = change(shutil.copytree(embedder, tmp_path / "model"), changes), tmp_path / "run"
  pairs = [{"anchor": f"a{'a' * n}", "positive": f"paris {'a' * n}a"} for n in range(16)]
  config = support.changed(
    plmx.get_config("promcse_tiny:simcse"),
    init_from=str(folder),
    data__path=str(support.write_jsonl(tmp_path / "pairs.jsonl", pairs)),
    data__eval_path=str(search_set(tmp_path)),
    model__dtype="float32",
    mesh__data=1,
    batch_size=8,
    microbatch_size=support.ONE_PASS,
    steps=2,
  )
  result = plmx.run(config, run)
  before = support.command(capsys, "evaluate", folder, "--data", tmp_path)[1][0]
  assert support.history(run, "eval/mrr")[0] == pytest.approx(before["mrr"])
  trained = plmx.load(run)
  assert trained.pooling() == plmx.load(folder).pooling() and "pooler" not in trained.params
  assert plmx.run(config, run).keys() == result.keys()  # The run's own weights stand in.
  trained.export(tmp_path / "hf", "hf")
  assert_same_vectors(trained, tmp_path / "hf")


def test_training_rows_have_the_prompts_from_a_file_and_from_a_corpus(embedder, tmp_path):
  from plmx.train.trainer import make_task

  folder = change(shutil.copytree(embedder, tmp_path / "model"), {MODEL: {"prompts": PROMPTS}})
  config = support.changed(plmx.get_config("promcse_tiny:simcse"), init_from=str(folder))
  config.data.eval_path, config.mesh.data, config.batch_size = str(search_set(tmp_path)), 1, 2
  records = [{"title": "a" * n, "text": "paris " + "a" * n} for n in (2, 3)]
  config.data.path = str(support.write_jsonl(tmp_path / "pairs.jsonl", records))
  for views in ("columns", "titles"):
    task = make_task(support.changed(config, data__views=views))[0]
    row = min(task.describe(task.batch(0, np.arange(2))), key=lambda row: len(row["anchor"]))
    assert row["anchor"] == "[CLS] query : a ##a [SEP]"
    assert row["positive"].startswith("[CLS] text : ") and "paris a ##a [SEP]" in row["positive"]
