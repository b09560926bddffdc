import gzip
import random

import pytest

import plmx
from plmx.data.knowledge import triples
from plmx.data.tables import bulk
from plmx.data.text_files import Source

ROWS = [[f"Q{n * 7 % 11}", f"P{n % 3}", f"Q{n * 5 % 17}"] for n in range(30)]
ODD_CELLS = [
  '"Q1"',
  'a"b',
  '"',
  "",
  " ",
  " Q2",
  "Q3\xa0",
  "a\xa0b",
  "e\u0301",
  "é",
  "a b",
  "-",
  "NA",
]
ODD_CELLS += ["007", "{'a': 1}", "\ufeffQ1", "\0", "Q1\x1c", "a\u2028b", "a,b", "a\tb", "#", "a\\b"]


def text_of(rows, mark="\t"):
  return "".join(mark.join(row) + "\n" for row in rows)


def by_a_loop(path):
  entities, relations, numbered = {}, {}, []
  for _, names in triples.read_triples(path):
    pairs = zip((entities, relations, entities), names, strict=True)
    numbered.append([known.setdefault(name, len(known)) for known, name in pairs])
  return list(entities), list(relations), numbered


def at_once(path):
  graph = triples.read_graph({"train": path})
  return graph.entities, graph.relations, graph.splits["train"].tolist()


def outcome(read, path, capsys):
  try:
    return read(path), capsys.readouterr().err
  except plmx.Error as error:
    return str(error)


@pytest.mark.parametrize(
  "content",
  [
    text_of(ROWS).encode(),
    gzip.compress(text_of(ROWS, " ").strip().encode()),
    ("30\n" + text_of([*ROWS[1:], ["e\u0301", "a\xa0b", "é"]]) + "\n").encode(),
    text_of([["Tail", "Head", "Relation"], *ROWS], ",").replace("\n", "\r\n").encode("utf-16"),
  ],
)
def test_usual_files_are_read_in_bulk(tmp_path, content):
  (path := tmp_path / "train").write_bytes(content)
  assert bulk.read_columns(Source(path), triples._FIELDS) and at_once(path) == by_a_loop(path)


def test_odd_files_give_what_reading_row_by_row_gives(tmp_path, capsys):
  rng, path = random.Random(0), tmp_path / "train.txt"
  header = ["head", "tail", "relation"]
  odd_rows = [
    header,
    ["---"] * 3,
    ["-"] * 3,
    ["a", "b"],
    [*"abcd"],
    [*"abc", ""],
    [],
    ["```"],
    ["9"],
  ]
  for odd in [*ODD_CELLS, *odd_rows] * 4:
    rows = [list(row) for row in rng.choice([[], [header], [["A title"]]]) + ROWS]
    if isinstance(odd, str):
      rng.choice(rows[1:])[rng.randrange(3)] = odd
    else:
      rows.insert(rng.choice([0, 9, len(rows)]), odd)
    path.write_text(text_of(rows, rng.choice("\t\t, ")))
    assert outcome(at_once, path, capsys) == outcome(by_a_loop, path, capsys), rows


def test_openke_numbers_are_turned_into_the_same_graph(tmp_path):
  (tmp_path / "entity2id.txt").write_text("3\nc\t2\na\t0\nb\t1\n")
  (tmp_path / "relation2id.txt").write_text("2\nr\t0\ns\t1\n")
  (path := tmp_path / "train2id.txt").write_text("2\n2 0 1\n1 2 0\n")
  assert at_once(path) == by_a_loop(path) == (["c", "a", "b"], ["s", "r"], [[0, 0, 1], [2, 1, 0]])
