"""`plmx report`: one page that compares runs."""

import html
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plmx import charts, files
from plmx.errors import Error
from plmx.tools import run_groups
from plmx.tools.run_groups import Group, Run, differences, group_runs
from plmx.train.history import read_history

_TITLE = "plmx: runs compared"


def mean_and_spread(group: Group, key: str) -> str:
  if key not in group.mean:
    return ""
  if key.endswith("/examples"):
    return f"{group.mean[key]:,.0f}"
  return f"{group.mean[key]:.4f}" + (
    "" if math.isnan(group.std[key]) else f" ± {group.std[key]:.4f}"
  )


def _name(group: Group) -> str:
  folders = [run.folder.resolve() for run in group.runs]
  parents = {folder.parent for folder in folders}
  named = parents.pop() if len(parents) == 1 and folders[0].name.startswith("seed_") else folders[0]
  return os.path.join(*named.parts[-2:])


def _curves(groups: Sequence[Group]) -> str:
  """Each group's first run."""
  curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
  for number, group in enumerate(groups, 1):
    for record in read_history(group.runs[0].folder):
      for key in dict.fromkeys(("loss", "eval/loss", group.metric)):
        if record.get(key) is not None:
          curves.setdefault(key, {}).setdefault(f"#{number}", []).append(
            (record["step"], record[key])
          )
  return charts.plotted(charts.Plot(key, "step", lines) for key, lines in curves.items())


def _benchmark(found: dict[str, Any]) -> str:
  title = f"{found['benchmark'].upper()}: {found['init_from'] or 'random weights'}"
  changed = {"data.train_fraction": 1, "data.distractors": 0}
  title += "".join(f", {key}={found[key]}" for key, usual in changed.items() if found[key] != usual)
  average = (
    f"needs {', '.join(found['missing'])}" if found["missing"] else f"{found['average']:.4f}"
  )
  scores = [f"{score:.4f}" for score in found["scores"].values()]
  split = "test" if found["split"] == "test" else "dev"
  table = charts.grid(["split", *found["scores"], "average"], [[split, *scores, average]])
  return f"<h2>{html.escape(title)}</h2>{table}"


def write_page(output: Path, body: str) -> None:
  """Replaces an earlier comparison, but nothing else."""
  if output.exists() and (output.is_dir() or _TITLE.encode() not in output.read_bytes()[:200]):
    raise Error(
      f"{output} exists and is not a comparison that plmx wrote. Choose another --output."
    )
  files.make_folder(output.parent)
  files.write_text(output, charts.page(_TITLE, body))


def write_comparison(runs: Sequence[Run], output: Path) -> dict[str, Any]:
  """Returns the page's figures."""
  groups = group_runs(runs)
  settings, averages = differences(groups), run_groups.averages(groups)
  header = ["", *(f"#{n} {_name(group)}" for n, group in enumerate(groups, 1))]
  keys = dict.fromkeys(key for group in groups for key in group.mean)
  scores = [[key, *(mean_and_spread(group, key) for group in groups)] for key in keys]
  seeds = ["runs", *(len(group.runs) for group in groups)]
  body = (
    "".join(map(_benchmark, averages))
    + "<h2>Scores: mean ± standard deviation over seeds</h2>"
    + charts.grid(header, [seeds, *scores])
    + "<h2>Settings that differ</h2>"
    + charts.grid(header, ([key, *(values[key] for values in settings)] for key in settings[0]))
    + f"<h2>Curves of each first run</h2>{_curves(groups)}"
  )
  write_page(output, body)
  summaries = [group.summary(values) for group, values in zip(groups, settings, strict=True)]
  return {"report": str(output), "groups": summaries, "benchmarks": averages}
