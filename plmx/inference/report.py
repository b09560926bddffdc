"""The page that `plmx evaluate --report` writes: the scores, then what went wrong."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

from plmx import charts
from plmx.data.review import Label, Line, Mistake, Review, per_label, sameness

_LARGEST_MATRIX, _MOST_CONFUSIONS = 25, 30
_CONTEXT, _LONGEST_TEXT = 200, 1000  # In characters.
_STYLE = """<style>
.matrix td, .matrix th { padding: 0.2rem 0.6rem; text-align: right; border: 1px solid #ddd }
.mistake { margin: 1rem 0; padding-left: 0.8rem; border-left: 3px solid #ddd }
.mistake th { min-width: 5rem; padding-right: 1rem; white-space: nowrap; text-align: left;
  vertical-align: top; color: #555; font-weight: normal }
.mistake td { border: 0; white-space: pre-wrap; overflow-wrap: anywhere }
.place { color: #555; font-size: 0.85em; overflow-wrap: anywhere }
mark { background: #cdebd3 } mark.wrong { background: #fbc9c4 }
mark small { margin-left: 0.3em; color: #444 }
</style>"""


def _name(label: Label) -> str:
  return "(none)" if label is None else label


def _by_label(confusions: Mapping[tuple[Label, Label], int]) -> str:
  rows = (
    [label, *(f"{each[name]:.3f}" for name in ("precision", "recall", "f1")), f"{each['count']:,}"]
    for label, each in sorted(per_label(confusions).items(), key=lambda item: -item[1]["count"])
  )
  header = "Label", "Precision", "Recall", "F1", "Count"
  return f"<h2>Scores by label</h2>{charts.grid(header, rows)}"


def _matrix(confusions: Mapping[tuple[Label, Label], int]) -> str:
  """Each cell is shaded by its share of its row. Too many labels give a list instead."""
  labels = sorted({label for pair in confusions for label in pair}, key=lambda x: (x is None, x))
  if len(labels) > _LARGEST_MATRIX:
    wrong = [(_name(a), _name(b), count) for (a, b), count in confusions.items() if a != b]
    rows = sorted(wrong, key=lambda row: -row[2])[:_MOST_CONFUSIONS]
    return f"<h2>The commonest confusions</h2>{charts.grid(('Gold', 'Model', 'Count'), rows)}"
  names = [f"<th>{html.escape(_name(label))}</th>" for label in labels]
  lines = [f"<tr><td></td>{''.join(names)}</tr>"]
  for gold, name in zip(labels, names, strict=True):
    counts, cells = [confusions.get((gold, found), 0) for found in labels], []
    for found, count in zip(labels, counts, strict=True):
      colour = "46 160 67" if found == gold else "220 60 50"
      shade = f"background: rgb({colour} / {0.6 * count / max(sum(counts), 1):.2f})"
      cells.append(f'<td style="{shade}">{count or ""}</td>')
    lines.append(f"<tr>{name}{''.join(cells)}</tr>")
  return (
    "<h2>Confusions</h2><p>Each row is a gold label, and each column is the model's.</p>"
    f'<table class="matrix">{"".join(lines)}</table>'
  )


def _shortened(text: str, is_first: bool, is_last: bool) -> str:
  """Of the text between marks, what is near one."""
  head, tail = (0 if is_first else _CONTEXT), (0 if is_last else _CONTEXT)
  if is_first and is_last:
    head = _LONGEST_TEXT
  if len(text) > head + tail + _CONTEXT // 4:
    text = f"{text[:head]} … {text[len(text) - tail :]}"
  return html.escape(text)


def _highlighted(line: Line) -> str:
  parts, at = list[str](), 0
  for start, end, label, is_wrong in sorted(line.marks):
    start = max(start, at)  # Marks may overlap.
    parts.append(_shortened(line.text[at:start], not parts, False))
    named = f"<small>{html.escape(label)}</small>" if label else ""
    opening = '<mark class="wrong">' if is_wrong else "<mark>"
    parts.append(f"{opening}{html.escape(line.text[start:end])}{named}</mark>")
    at = max(start, end)
  return "".join([*parts, _shortened(line.text[at:], not parts, True)])


def _mistake(mistake: Mistake) -> str:
  rows = "".join(
    f'<tr><th>{html.escape(line.name)}</th><td dir="auto">{_highlighted(line)}</td></tr>'
    for line in mistake.lines
  )
  place = f'<div class="place">{html.escape(mistake.place)}</div>'
  return f'<div class="mistake">{place}<table>{rows}</table></div>'


def page(
  title: str, scores: Mapping[str, Any], review: Review, plots: Sequence[charts.Plot] = ()
) -> str:
  parts = [_STYLE]
  if alarm := sameness(review.confusions):
    parts.append(charts.warning(alarm))
  parts.append(charts.table(scores))
  if plots:
    parts.append(charts.plotted(plots))
  if review.confusions:
    parts += [_by_label(review.confusions), _matrix(review.confusions)]
  if review.worst:
    parts.append(f"<h2>The worst mistakes</h2><p>First come those {html.escape(review.order)}.</p>")
    parts += map(_mistake, review.worst)
  return charts.page(title, "".join(parts))
