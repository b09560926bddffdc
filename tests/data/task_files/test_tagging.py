"""Tags as treebanks and Korean sets have them, and raw text cut as the training data was."""

import unicodedata

import pytest

import plmx
from plmx.data import tables
from plmx.data.tables.records import Options
from plmx.data.tagging import entities, mark_no_spans
from plmx.data.task_files import sentences, units
from tests import support
from tests.interop.toys import roberta_like
from tests.tasks.finetuning import toys


def conll_u(*rows):
  return "".join("\t".join([*row, *"_" * (10 - len(row))]) + "\n" for row in rows)


TREEBANK = "# newdoc\n# text = \"Don't\n" + conll_u(
  ("1", '"', '"', "PUNCT", "``"),
  ("2-3", "Don't"),
  ("2", "Do", "do", "AUX", "VB"),
  ("3", "n't", "not", "PART", "RB"),
  ("3.1", "go", "go", "VERB", "VB"),
  ("4", "# 1", "#", "SYM", "NN"),
)


def test_a_treebank_gives_its_words_and_parts_of_speech(tmp_path):
  (path := tmp_path / "a").write_text(f"{TREEBANK}\n{TREEBANK}")
  first, second = sentences.read_sentences(path, Options())
  assert (first.text, first.tags) == ("\" Do n't # 1", ("PUNCT", "AUX", "PART", "SYM"))
  assert first == second and (first.line, second.line) == (3, 12)
  assert sentences.read_sentences(path, Options(label_column="XPOS"))[0].tags[1] == "VB"


def test_the_role_may_come_last():
  tags = ["PER-B", "PER-I", "PER_B", "-", "ORG_B", "ORG_I"]
  assert entities(tags) == [("PER", 0, 2), ("PER", 2, 3), ("ORG", 4, 6)]


def test_parts_of_speech_mark_no_spans():
  assert mark_no_spans(["NOUN", "VERB", "X", "M"])
  assert not any(map(mark_no_spans, (["O", "PER"], ["B", "M", "E", "S"], ["-", "PER_B"])))


@pytest.mark.parametrize(
  "trained, raw, cut",
  [
    ("Rain|hit|Busan|.", "It's Busan.", "It|'|s|Busan|."),
    ("비가|부산에|왔다.", "김씨는 갔다.", "김씨는|갔다."),
    ("부|산|에||간|다", "LG는 간다", "L|G|는||간|다"),
    ("北|京|2|0", "去 北京08", "去|北|京|0|8"),
    ("小明|住|在|南京", "我们住在北京。", "我们|住|在|北京|。"),
  ],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_raw_text_is_cut_as_the_training_words_were(trained, raw, cut, form):
  options = Options(labelled=False, units=units.find(trained.split("|")))
  (found,) = sentences.from_table(tables.table_of([unicodedata.normalize(form, raw)]), options)
  assert [found.text[start:end] for start, end in found.words] == cut.split("|")


@pytest.mark.parametrize("trained", ["私|は|東京|に|行く", "나|는|부산|에|갔|다"])
def test_raw_text_is_refused_where_plmx_cannot_find_the_words(trained):
  options = Options(labelled=False, units=units.find(trained.split("|")))
  with pytest.raises(plmx.Error, match="record 1 is raw text.*--units spaces"):
    sentences.from_table(tables.table_of(["raw"]), options)


def test_a_tagger_of_characters_finds_entities_inside_words(tmp_path):
  """Byte-level pieces differ with the spaces around them, so raw text must be spaced alike."""
  roberta_like("bpe").save(tmp_path)
  texts = ["abc de", "ce abd", "dab e", "e cabc", "de ab"] * 8
  tags = [[{"a": "B-X", "b": "I-X"}.get(letter, "O") for letter in text] for text in texts]
  records = [{"tokens": list(text), "tags": row} for text, row in zip(texts, tags, strict=True)]
  path = str(support.write_jsonl(tmp_path / "tags.jsonl", records))
  changes = {"data__path": path, "data__eval_path": path, "data__tokenizer": str(tmp_path)}
  plmx.run(toys.config("tag", tmp_path, data__seq_len=24, **changes), tmp_path / "run")
  model = plmx.load(tmp_path / "run")
  raw, given = model.predict(["e cabc"]), model.predict([{"tokens": list("e cabc")}])
  (found,) = raw[0]["entities"]
  assert (found["text"], found["start"], found["end"]) == ("ab", 3, 5)
  assert found["score"] == given[0]["entities"][0]["score"]
