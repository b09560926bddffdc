import openpyxl
import pytest

import plmx
from plmx.data import tables
from plmx.data.embeddings.passages import Passages
from plmx.data.embeddings.views import read_views
from plmx.data.knowledge.triples import read_triples
from plmx.data.tables.records import Options
from plmx.data.tables.values import as_list
from plmx.data.task_files.splits import find_sources
from tests.data import saving
from tests.data_pipelines.reading import read as read_documents

TEXTS = [f"the {thing} was {how}" for thing in ("film", "book", "song") for how in ("good", "dull")]


def write(tmp_path, text, name="table"):
  (tmp_path / name).write_text(text)
  return tmp_path / name


def rows_of(path, **options):
  table = tables.read_table(path, Options(labelled=False, **options))
  return [list(record.values()) for record in table.records]


@pytest.mark.parametrize("header", ["review_id,review_text", "Nummer,Bewertung", "번호,후기", ""])
def test_a_header_is_told_from_data_whatever_its_names(tmp_path, header):
  rows = [[f"r{n}", text] for n, text in enumerate(TEXTS)]
  text = "\n".join([header, *map(",".join, rows)])
  assert rows_of(write(tmp_path, text, "new.csv")) == rows


def test_a_first_row_that_could_be_either_is_left_to_the_user(tmp_path):
  path = write(tmp_path, "Frage\tAntwort\nWie geht es dir\tMir geht es gut\n")
  with pytest.raises(plmx.Error, match="could be a header or data. Set data.header"):
    rows_of(path)
  assert [len(rows_of(path, header=header)) for header in (True, False)] == [1, 2]
  assert len(rows_of(path, usual_text_columns=["frage"])) == 1


def test_every_line_of_plain_text_is_a_record_as_it_stands(tmp_path):
  lines = ['"It opens here', "", "---", 'and closes, here"', "a\tb", '"Quoted."', "Total 3"]
  assert rows_of(write(tmp_path, "\n".join(lines))) == [[line] for line in lines]
  assert rows_of(write(tmp_path, "a\tb\nc\td\n"), format="lines") == [["a\tb"], ["c\td"]]


@pytest.mark.parametrize(
  "above, end", [("", ""), ("sep=,\n", ""), ("# Exported\nBy us\n", ""), ("", ",")]
)
def test_one_column_may_have_cells_of_several_lines(tmp_path, above, end):
  text = f'{above}text{end}\n"One, and\n\ntwo"{end}\nthree{end}\n'
  records = tables.read_table(write(tmp_path, text, "a.csv"), Options(labelled=False)).records
  first = 2 + above.count("\n")
  assert [(r.line, r["text"]) for r in records] == [
    (first, "One, and\n\ntwo"),
    (first + 3, "three"),
  ]


def test_quotes_that_are_part_of_a_name_stay(tmp_path):
  triples = [['"Heroes"', "by", "Q1"], ["Heroes", "by", "Q2"], ['"Hello, World"', "in", "Total"]]
  path = write(tmp_path, "# A note here\n" + "\n".join(map("\t".join, triples)))
  assert [cells for _, cells in read_triples(path)] == triples


@pytest.mark.parametrize(
  "cell",
  [
    '["a b", "it\'s", 3]',
    "['a b', \"it's\", 3]",
    "('a b', 'it\\'s', 3)",
    "['a b' \"it's\"\n 3]",
    "[np.str_('a b'), np.str_(\"it's\"), np.int64(3)]",
  ],
)
def test_a_list_in_a_cell_is_read_as_its_writer_meant(cell):
  assert as_list(cell, "here") == ["a b", "it's", 3]


def test_a_workbook_with_several_tables_needs_its_sheet_named(tmp_path):
  book = openpyxl.Workbook()
  for name in ("train", "dev"):
    sheet = book.create_sheet(name)
    for row in [[], [None, "text", "label"], [None, name, 1.0]]:
      sheet.append(row)
  book.save(path := tmp_path / "book.xlsx")
  with pytest.raises(plmx.Error, match="sheets train, dev .*book.xlsx@train"):
    rows_of(path)
  (record,) = tables.read_table(f"{path}@dev", Options()).records
  assert (record, record.line) == ({"text": "dev", "label": "1"}, 3)
  assert [document.text for document in read_documents(f"{path}@dev")] == ["dev"]


def test_a_saved_dictionary_of_data_sets_gives_its_splits(tmp_path):
  for split in ("train", "validation"):
    saving.save("dataset", [{"text": f"{split} {n}"} for n in range(4)], tmp_path).rename(
      tmp_path / split
    )
  write(tmp_path, '{"splits": ["train", "validation"]}', "dataset_dict.json")
  assert rows_of(find_sources(tmp_path, None, None).dev) == [[f"validation {n}"] for n in range(4)]
  assert [document.text for document in read_documents(tmp_path)] == [
    f"train {n}" for n in range(4)
  ]


def test_a_title_is_embedded_before_its_text(tmp_path):
  path = write(tmp_path, "_id,title,body\nd1,Tea,It is a drink.\nd2,,It is a grain.\n")
  found = [(passage.id, *passage.texts) for passage in Passages(path, Options())]
  assert found == [("d1", "Tea It is a drink."), ("d2", "It is a grain.")]


def test_contrastive_columns_go_by_the_field_s_names(tmp_path, capsys):
  records = [{"neg": ["n 1", "n 2", "n 3"], "query": "q", "pos": ["p 1", "p 2"], "score": 0.5}]
  for form in ("jsonl", "csv"):
    found = read_views(saving.save(form, records, tmp_path), Options(), most_negatives=1)
    assert [example.texts for example in found] == [("q", "p 1", "n 1"), ("q", "p 2", "n 2")]
    assert "1 more" in (log := capsys.readouterr().err) and "unused: score" in log


@pytest.mark.parametrize("header", ["sentence1,sentence2,label\n", "a,b,how alike\n", ""])
def test_a_score_is_never_a_hard_negative(tmp_path, header):
  rows = "".join(f"{text},{text} indeed,{n}.5\n" for n, text in enumerate(TEXTS))
  with pytest.raises(plmx.Error, match="has a label or a score .* data.text_columns"):
    read_views(path := write(tmp_path, header + rows), Options())
  first, *_ = read_views(path, Options(label_column=3))
  assert (len(first.texts), first.label) == (2, 0.5)


def test_a_list_of_labels_is_a_teachers_scores_only_if_it_has_one_for_each_passage(tmp_path):
  for label, want in (([2, 0.5], (2, 0.5)), (["tea", "rice"], None), ([7], None)):
    records = [{"query": "q", "positive": "p", "negative_1": "n", "label": label}]
    (found,) = read_views(saving.save("jsonl", records, tmp_path), Options())
    assert found.label == want
