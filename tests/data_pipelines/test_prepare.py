import bz2
import gzip
import json
import lzma
import shutil

import numpy as np
import pytest

import plmx
from plmx.data.corpus import Corpus
from plmx.data.tokenizer_files import load_tokenizer
from plmx.data_pipelines import sample
from plmx.data_pipelines.cache import open_corpus
from plmx.data_pipelines.encoding import encode
from plmx.data_pipelines.prepare import prepare
from plmx.data_pipelines.segmentation import split_sentences
from tests import support

BLOCKS = "w1 w2\nw4 w5\n\nw7\nw8 w10\n"


@pytest.fixture
def prepared(toy_corpus, tmp_path):
  def build(*inputs, **options):
    output = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
    prepare(inputs, output, tokenizer=load_tokenizer(toy_corpus), **options)
    return Corpus(output)

  return build


def documents_of(corpus):
  words, bounds = corpus.tokenizer.pieces(corpus.tokens), corpus.sentence_bounds
  sentences = [" ".join(words[a:b]) for a, b in zip(bounds, bounds[1:], strict=False)]
  bounds = corpus.document_bounds
  return [sentences[a:b] for a, b in zip(bounds, bounds[1:], strict=False)]


@pytest.mark.parametrize(
  "text, sentences",
  [
    ("Dr. Who met J. Smith, e.g. in Fig. 2. It was 3.5 m! Why? no.", 3),
    ('He said "Go." Then he left.\nA heading\nMore', 4),
    ("今天下雨。他说：“不去了！”明天呢?再说", 4),
  ],
)
def test_sentences_are_split_and_nothing_is_lost(text, sentences):
  parts = [text[a:b] for a, b in split_sentences(text)]
  assert len(parts) == sentences and "".join(parts) == text.replace("\n", "")


def test_chinese_words_are_jiebas_and_change_no_id():
  tokenizer = load_tokenizer(support.hub_model("google-bert/bert-base-chinese"))
  text = "我喜欢自然语言处理和iphone手机"
  document = encode([text], tokenizer)
  assert document.word_starts.astype(int).tolist() == [1, 1, 0, 1, 0, 0, 0, 1, 0, 1, 1, 1, 0]
  assert document.tokens.tolist() == tokenizer.backend.encode(text).ids[1:-1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_found_by_content(prepared, tmp_path, pack):
  (tmp_path / "text.dat").write_bytes(pack(BLOCKS.encode()))
  assert documents_of(prepared(tmp_path / "text.dat")) == [["w1 w2", "w4 w5"], ["w7", "w8 w10"]]


def test_files_folders_and_globs_give_the_same_corpus(prepared, tmp_path):
  paths = [tmp_path / "raw/a.txt", tmp_path / "raw/deep/b.txt"]
  paths[1].parent.mkdir(parents=True)
  for path, text in zip(paths, [BLOCKS, "w20\nw22\n\nw23\n"], strict=True):
    path.write_text(text)
  ways = [paths, [tmp_path / "raw"], [f"{tmp_path}/raw/**/*.txt"], [tmp_path / "raw", paths[0]]]
  corpora = [prepared(*inputs) for inputs in ways]
  assert corpora[0].num_documents == 4 and len({c.fingerprint for c in corpora}) == 1


def test_links_and_mentions_are_stored(prepared, tmp_path):
  mention = {"start": 6, "end": 12, "entity": "Q1"}
  records = [
    {"id": "a", "title": "Å", "text": "w1\nw2 w3x w4", "links": ["b", "gone", "a"]},
    {"id": "empty", "text": " "},
    {"id": "b", "text": "w1\nw2 w3x w4", "links": ["a"], "mentions": [mention]},
  ]
  records[2]["text"] += " w5"
  corpus = prepared(support.write_jsonl(tmp_path / "linked.jsonl", records))
  assert (corpus.links.tolist(), corpus.link_bounds.tolist()) == ([1, 0], [0, 1, 2])
  covered = corpus.tokens[corpus.mention_starts[0] : corpus.mention_stops[0]]
  assert corpus.tokenizer.pieces(covered) == ["w3", "##x", "w4"]
  assert (corpus.entities[0], corpus.titles[0], corpus.ids[1]) == ("Q1", "Å", "b")
  summary = corpus.manifest["summary"]
  assert summary["dangling_links"] == 1
  assert summary["dropped"] == {"empty_documents": 1, "repeated_or_self_links": 1}


def test_workers_change_nothing(prepared, toy_corpus):
  source = toy_corpus.parent / "toy.jsonl"
  assert prepared(source, workers=2).fingerprint == Corpus(toy_corpus).fingerprint


def test_held_out_documents_do_not_depend_on_the_order(prepared, toy_corpus, tmp_path):
  lines = (toy_corpus.parent / "toy.jsonl").read_text().splitlines()
  (tmp_path / "reversed.jsonl").write_text("\n".join(reversed(lines)))
  both = Corpus(toy_corpus), prepared(tmp_path / "reversed.jsonl")
  first, second = ({corpus.ids[n] for n in corpus.split(0.2)[1]} for corpus in both)
  assert first == second and len(first) == round(0.2 * len(lines))


@pytest.mark.parametrize(
  "content, words",
  [
    (b'{"text": "w1"}\n{"text": "w2\n', "line 2: broken JSON"),
    (b'{"text": "w1"}\n{"body": "w2"}\n', "line 2.*`text`"),
    (b'{"text": "w1", "links": "a"}\n', "line 1.*must be a list"),
    (b'{"text": "w1", "mentions": [{"start": 0, "end": 9, "entity": "e"}]}', "not inside"),
    (b"w1\n\0\1\2", "binary"),
    (gzip.compress(BLOCKS.encode() * 99, mtime=0)[:-12], "cannot be read"),
    (b"\n \n", "is empty"),
  ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(prepared, tmp_path, content, words):
  (tmp_path / "input").write_bytes(content)
  with pytest.raises(plmx.Error, match=f"input.*{words}"):
    prepared(tmp_path / "input")
  assert [path.name for path in tmp_path.iterdir()] == ["input"]


def test_an_output_folder_is_never_overwritten(toy_corpus):
  with pytest.raises(plmx.Error, match="not an empty folder"):
    prepare([toy_corpus.parent / "toy.jsonl"], toy_corpus)


def test_a_damaged_or_newer_corpus_is_refused(toy_corpus, tmp_path):
  copy = shutil.copytree(toy_corpus, tmp_path / "copy")
  np.save(copy / "tokens.npy", np.load(copy / "tokens.npy")[:-1])
  with pytest.raises(plmx.Error, match="tokens.npy is missing or damaged"):
    Corpus(copy)
  manifest = json.loads((copy / "manifest.json").read_text())
  (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
  with pytest.raises(plmx.Error, match="Upgrade plmx"):
    Corpus(copy)


def test_raw_files_are_prepared_once_and_again_when_they_change(toy_corpus, tmp_path):
  path, tokenizer = tmp_path / "text.txt", load_tokenizer(toy_corpus)
  path.write_text(BLOCKS)
  first = open_corpus(path, tokenizer)
  assert open_corpus(path, tokenizer).path == first.path
  path.write_text(BLOCKS + "\nw11\n")
  assert open_corpus(path, tokenizer).num_documents == first.num_documents + 1


def test_a_trained_vocabulary_is_repeatable_and_covers_its_text(tmp_path):
  records = [{"text": document.text} for document in sample.read()[:40]]
  source = support.write_jsonl(tmp_path / "text.jsonl", records)
  for name in ("1", "2"):
    done = support.python("-m", "plmx", "prepare", source, "--output", tmp_path / name)
    assert json.loads(done.stdout)["unknown_rate"] == 0
  first, second = Corpus(tmp_path / "1"), Corpus(tmp_path / "2")
  assert first.fingerprint == second.fingerprint
  assert len(first.tokenizer.encode_plain(["the return"])[0]) == 2


def test_the_sample_has_links_entities_and_chinese():
  documents = sample.read()
  assert len(documents) > 500 and sum(len(d.links) for d in documents) > 1000
  mentions = [(d.text[m.start : m.end], m.entity) for d in documents for m in d.mentions]
  assert len(mentions) > 500 and all(entity.endswith(text) for text, entity in mentions)
  assert any("。" in d.text for d in documents)
