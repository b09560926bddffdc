"""A step on some rows of a table, at a cost that does not depend on the table's size."""

from collections.abc import Mapping

import jax
from jaxtyping import Array, Int

from plmx.tasks.base import Tree

Rows = Mapping[str, Int[Array, "_"]]  # As in `Selection`.


def _rows_at(path: tuple, rows: Rows) -> Int[Array, "N"] | None:
  """An optimizer's moments have their parameter's dictionary keys."""
  keys = (str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey))
  name = "/".join(keys)
  return next((rows[table] for table in rows if f"/{name}".endswith(f"/{table}")), None)


def take(tree: Tree, rows: Rows) -> Tree:
  """Parameters or an optimizer's state, with each table cut down to its `rows`."""

  def one(path: tuple, whole: Array) -> Array:
    chosen = _rows_at(path, rows)
    return whole if chosen is None else whole.at[chosen].get(mode="fill", fill_value=0)

  return jax.tree.map_with_path(one, tree)


def put(tree: Tree, rows: Rows, parts: Tree) -> Tree:
  """`tree` with the `parts` where `take` took them from."""

  def one(path: tuple, whole: Array, part: Array) -> Array:
    chosen = _rows_at(path, rows)
    return part if chosen is None else whole.at[chosen].set(part, mode="drop")

  return jax.tree.map_with_path(one, tree, parts)
