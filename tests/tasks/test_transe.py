import jax
import numpy as np
import pytest

import plmx
from plmx.checkpoints import graph_run
from plmx.data.knowledge.answers import Answers, Ranking
from plmx.data.knowledge.triples import find_files, read_graph, read_triples
from plmx.data.knowledge.vectors import open_vectors
from plmx.models.transe import TransE
from plmx.tasks.base import Context
from plmx.train.trainer import make_task
from tests import support

SIDE = 8
MOVES = {"right": (1, 0), "up": (0, 1), "diagonal": (1, 1), "far right": (2, 0)}
GRID = [
  (f"at {x} {y}", move, f"at {x + dx} {y + dy}")
  for move, (dx, dy) in MOVES.items()
  for x in range(SIDE - dx)
  for y in range(SIDE - dy)
]


def write(path, triples, mark="\t"):
  path.write_text("".join(mark.join(triple) + "\n" for triple in triples))
  return path


def config_of(folder, variant="softmax", **changes):
  write(folder / "train.txt", [t for n, t in enumerate(GRID) if n % 10 > 1])
  write(folder / "valid.txt", GRID[::10]), write(folder / "test.txt", GRID[1::10])
  small = {"data.path": str(folder), "model.width": 12, "batch_size": 32, "mesh.data": 1}
  return support.changed(plmx.get_config(f"transe:{variant}"), **small | changes)


@pytest.mark.parametrize("distance, inverses", [("l1", False), ("l2", True)])
def test_ranks_equal_a_loop(distance, inverses):
  rng = np.random.default_rng(0)
  known = np.unique(rng.integers([20, 3, 20], size=(200, 3)), axis=0)
  model = TransE(width=3, distance=distance, unit_length=False, inverses=inverses)
  params = {  # Small whole numbers, so that there are exact ties.
    "entities": rng.integers(3, size=(20, 3)).astype(np.float32),
    "relations": rng.integers(3, size=(6, 3)).astype(np.float32),
  }

  def rank(triple, end, filtered):
    e, r, order = params["entities"], params["relations"], 1 + (distance == "l2")
    step = r[2 * triple[1] + (end == 0)] if inverses else r[triple[1]] * (1 if end else -1)
    distances = np.linalg.norm(e[triple[2 - end]] + step - e, order, axis=1)
    others = [[*triple[:end], n, *triple[end + 1 :]] for n in range(20)]
    rivals = distances[[x not in (known if filtered else triple[None]).tolist() for x in others]]
    return (
      1 + (rivals < distances[triple[end]]).sum() + (rivals == distances[triple[end]]).sum() / 2
    )

  ranking = Ranking(known[:40], Answers(known, 20, 3), most=20)
  got = model.ranks(params, ranking.candidates, ranking.batch(np.arange(40)))
  want, raw = (np.array([[rank(t, end, f) for end in (2, 0)] for t in known[:40]]) for f in (1, 0))
  np.testing.assert_array_equal(got, want)
  assert (want <= raw).all() and (want < raw).any() and (want % 1).any()

  batch = ranking.batch(np.arange(40))
  constant = model.ranks(jax.tree.map(np.zeros_like, params), ranking.candidates, batch)
  np.testing.assert_array_equal(constant, 1 + (~batch["is_true"]).sum(-1) / 2)


def test_the_margin_loss_is_that_of_false_triples_with_bernoulli_ends(tmp_path):
  config = config_of(tmp_path, "margin", batch_size=400, task__margin=1.0)
  write(tmp_path / "train.txt", [("hub", "has", f"e{n}") for n in range(9)] + GRID)
  task = make_task(config)[0]
  batch, params = task.batch(0, np.arange(400)), task.init(jax.random.key(0)).trainable
  assert batch["ends"][batch["triples"][:, 1] == 0].mean() == pytest.approx(0.9, abs=0.06)
  false = np.repeat(batch["triples"][:, None], 25, axis=1)
  np.put_along_axis(false, 2 - 2 * batch["ends"][..., None], batch["negatives"][..., None], axis=2)
  assert not {*map(tuple, false.reshape(-1, 3))} & {*map(tuple, task.graph.splits["train"])}

  def distance(triples):
    tables = [np.asarray(params[name]) for name in ("entities", "relations", "entities")]
    h, r, t = (table[triples[..., n]] for n, table in enumerate(tables))
    h, r, t = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (h, r, t))
    return np.abs(h + r - t).sum(-1)

  want = np.maximum(0, 1 + distance(batch["triples"])[:, None] - distance(false)).mean(1)
  got = task.forward(params, batch, Context(True, None, None, None)).losses["loss"]
  np.testing.assert_allclose(got, want, atol=1e-5)


def test_it_learns_a_grid_and_exports_its_vectors(tmp_path, capsys):
  config = config_of(tmp_path, steps=400, optimizer__learning_rate=0.1, model__vector_dropout=0.0)
  result, run = plmx.run(config, tmp_path / "run"), tmp_path / "run"
  assert result["test/mrr"] > 0.9 and result["test/examples"] == len(GRID[1::10])
  flags = "--data", tmp_path / "test.txt", "--report", tmp_path / "x.html"
  _, (scores,), _ = support.command(capsys, "evaluate", run, *flags)
  assert (scores["hits_at_1"] < 1) == ("Its two ends have" in (tmp_path / "x.html").read_text())
  assert scores == pytest.approx({name: result[f"test/{name}"] for name in scores})
  unknown = write(tmp_path / "other.txt", [GRID[0], ("at 0 0", "left", "at 1 0")])
  assert "line 2: the graph of" in support.command(capsys, "evaluate", run, "--data", unknown)[2]

  support.command(capsys, "export", run, "--format=vectors", "--output", tmp_path / "out")
  (graph, _, params), table = graph_run.read_run(run), open_vectors(tmp_path / "out")
  raw = params["entities"][graph.entities.index("at 3 4")]
  length = np.sqrt(np.square(raw).sum())  # `norm` of a vector is BLAS's, whose last bit varies.
  np.testing.assert_allclose(table.array[table.ids.index("at 3 4")], raw / length)
  assert (
    "--format vectors"
    in support.command(capsys, "export", run, "--format=hf", "--output", tmp_path / "hf")[2]
  )


@pytest.mark.parametrize("variant", ["softmax", "margin"])
def test_devices_and_accumulation_change_nothing(tmp_path, variant):
  config = config_of(
    tmp_path, variant, steps=5, log_every=1, model__vector_dropout=0.2, task__negatives=9
  )
  one = plmx.run(config, tmp_path / "one")
  four = plmx.run(support.changed(config, mesh__data=4, microbatch_size=2), tmp_path / "four")
  assert one == pytest.approx(four)
  losses = [support.history(tmp_path / name, "loss") for name in ("one", "four")]
  np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)


def test_the_answers_of_a_relation_task_are_left_out(tmp_path):
  record = {"tokens": ["a", "b"], "h": ["", "at 3 0", [[0]]], "t": ["", "at 2 0", [[1]]]}
  task_file = support.write_jsonl(tmp_path / "task.jsonl", [record] * 2)
  graph = make_task(config_of(tmp_path, data__leave_out=(str(task_file),)))[0].graph
  ((head, _, tail),) = graph.splits["left_out"]
  assert (graph.entities[head], graph.entities[tail]) == ("at 2 0", "at 3 0")
  assert [head, tail] not in graph.splits["train"][:, ::2].tolist()


@pytest.mark.parametrize(
  "name, sizes",
  [("codex-s", (2034, 42, 32888, 1827, 1828)), ("fb15k-237", (14541, 237, 272115, 17535, 20466))],
)
def test_real_graphs_have_their_counts(real_data, name, sizes):
  paths = find_files(real_data / "corpora/kg" / name)
  graph = read_graph(paths)
  assert (len(graph.entities), len(graph.relations), *map(len, graph.splits.values())) == sizes


@pytest.mark.parametrize(
  "mark, top", [("\t", []), (";", []), (",", [("Head", "Relation", "Tail")])]
)
def test_triples_as_people_save_them(tmp_path, mark, top):
  path = write(tmp_path / "train.txt", [*top, *GRID[:5], ("", "", ""), *GRID[5:9]], mark)
  path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
  assert [tuple(names) for _, names in read_triples(path)] == GRID[:9]


def test_a_header_gives_the_order_and_a_note_is_no_triple(tmp_path):
  path = write(tmp_path / "train.txt", [("# Made today",), ("head", "tail", "relation"), "abr"])
  assert [names for _, names in read_triples(path)] == [["a", "r", "b"]]


@pytest.mark.parametrize(
  "name, text, words",
  [
    ("train.txt", "a\tr\tb\na\tr\tc\nb\tr\n", r"train.txt, line 3: 2 cell.* table of 3"),
    ("train.txt", "a\tr\tb\na\t\tc\n", "line 2"),
    ("train2id.txt", "2\n0 1 0\n0 2 0\n", "line 3: 0 2 0 is not the numbers"),
    ("train2id.txt", "2\n0 1 0\n", "announces 2 rows, but there are 1"),
    ("other.txt", "a\tr\tb\n", "has no train.txt"),
  ],
)
def test_a_malformed_graph_is_named(tmp_path, name, text, words):
  files = {name: text, "entity2id.txt": "2\na\t0\nb\t1\n", "relation2id.txt": "1\nr\t0\n"}
  for file, content in files.items():
    (tmp_path / file).write_text(content)
  with pytest.raises(plmx.Error, match=words):
    make_task(support.changed(plmx.get_config("transe"), data__path=str(tmp_path)))


def test_the_authors_vectors_are_read_by_their_numbers_and_checked(tmp_path):
  (tmp_path / "entity2id.txt").write_text("2\r\nQ9\t1\r\nQ5\t0\r\n")
  (tmp_path / "entity2vec.vec").write_text("1\t2\t\n3\t4\t\n")
  table = open_vectors(tmp_path)
  assert table.ids == ["Q5", "Q9"] and table.take(np.array([1, -1])).tolist() == [[3, 4], [0, 0]]
  for text, words in {"1\t2.5\n": "lists 2 entities, but", "1\t2.5\n3\n": "line 2"}.items():
    (tmp_path / "entity2vec.vec").write_text(text)
    with pytest.raises(plmx.Error, match=words):
      open_vectors(tmp_path)
