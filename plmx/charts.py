"""Plots and tables for an HTML page that needs no server."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

TRAINING, EVALUATION = "training", "evaluation"
_COLOURS = {TRAINING: "C0", EVALUATION: "C1"}  # Whatever else a plot shows.
_STRETCHES = 1000  # More than a picture has pixels across.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
img { width: 24rem; max-width: 100% }
td { padding: 0.1rem 1.5rem 0.1rem 0; border-bottom: 1px solid #ddd; overflow-wrap: break-word;
  max-width: 48rem }
table { border-collapse: collapse }
summary { cursor: pointer; font-weight: 600; margin: 0.8rem 0 }
.warning { background: #fdecea; border-left: 4px solid #c62828; padding: 0.6rem 1rem }
.figures { display: flex; flex-wrap: wrap; gap: 0.8rem; margin: 1rem 0 }
.figures div { background: #f3f5f7; border-radius: 6px; padding: 0.6rem 1rem }
.figures strong { display: block; font-size: 1.5rem }
.figures small { color: #555 }
"""


class Plot(NamedTuple):
  title: str
  x_label: str
  curves: Mapping[str, Sequence[tuple[float, float]]]


class Figure(NamedTuple):
  """A number that is shown large."""

  name: str
  value: str
  note: str = ""


def _thinned(points: Sequence[tuple[float, float]]) -> Any:
  """The ends, and the lowest and highest point of each short stretch, so that every spike shows."""
  import numpy as np

  pairs = np.asarray(points, float).reshape(-1, 2)
  if len(pairs) <= 2 * _STRETCHES:
    return pairs
  kept = {0, len(pairs) - 1}
  for stretch in np.array_split(np.arange(len(pairs)), _STRETCHES):
    kept.update(stretch[[pairs[stretch, 1].argmin(), pairs[stretch, 1].argmax()]])
  return pairs[sorted(kept)]


def _draw(axes: Any, plot: Plot) -> bytes:
  """As SVG, in place of whatever the `axes` showed."""
  for line in list(axes.lines):
    line.remove()
  axes.relim()
  axes.set_prop_cycle(None)
  for label, points in plot.curves.items():
    marker = "o" if len(points) < 30 else ""
    axes.plot(*_thinned(points).T, label=label, color=_COLOURS.get(label), marker=marker, ms=3)
  axes.set_title(plot.title, y=1)
  axes.set_xlabel(plot.x_label)
  is_crowded = len(plot.curves) > 3  # Then the legend would hide curves, so it goes beside them.
  axes.legend(**({"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_crowded else {}))
  picture = io.BytesIO()
  axes.figure.savefig(
    picture, format="svg", metadata={"Date": None}, bbox_inches="tight" if is_crowded else None
  )
  return picture.getvalue()


def plotted(plots: Iterable[Plot]) -> str:
  """An <img> for each. Making axes is slow, so one pair serves all."""
  import matplotlib.figure

  images = []
  with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False}):
    figure = matplotlib.figure.Figure(figsize=(4.6, 3))
    figure.subplots_adjust(left=0.17, bottom=0.16, right=0.96)
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
    axes.xaxis.set_label_coords(0.5, -0.13)
    axes.yaxis.set_label_coords(0, 0.5)
    for plot in plots:
      source = f"data:image/svg+xml;base64,{base64.b64encode(_draw(axes, plot)).decode()}"
      images.append(f'<img alt="{html.escape(plot.title)}" src="{source}">')
  return "".join(images)


def table(rows: Mapping[str, Any]) -> str:
  def cell(value: Any) -> str:
    return f"<td>{html.escape(f'{value:.5g}' if isinstance(value, float) else str(value))}</td>"

  return f"<table>{''.join(f'<tr>{cell(k)}{cell(v)}</tr>' for k, v in rows.items())}</table>"


def grid(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
  def line(cells: Sequence[Any]) -> str:
    texts = (html.escape("" if cell is None else str(cell)) for cell in cells)
    return f"<tr>{''.join(f'<td>{text}</td>' for text in texts)}</tr>"

  top = f'<thead style="font-weight: bold">{line(header)}</thead>'
  return f"<table>{top}{''.join(map(line, rows))}</table>"


def figures(shown: Iterable[Figure]) -> str:
  box = "<div>{}<strong>{}</strong><small>{}</small></div>"
  boxes = "".join(box.format(*map(html.escape, figure)) for figure in shown)
  return f'<section class="figures">{boxes}</section>'


def warning(text: str) -> str:
  return f'<p class="warning">{html.escape(text)}</p>'


def folded(title: str, body: str) -> str:
  return f"<details><summary>{html.escape(title)}</summary>{body}</details>"


def page(title: str, body: str) -> str:
  name = html.escape(title)
  return (
    f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{name}</title>'
    f"<style>{_STYLE}</style><h1>{name}</h1>{body}</html>\n"
  )
