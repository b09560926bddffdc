import base64
import re

import pytest

from plmx.charts import Plot, _thinned, plotted


@pytest.fixture(scope="module")
def blank_charts():
  """Here they are drawn."""


def words_of(plots):
  """Of each chart: its ticks, labels and legend, then the colours of its curves."""
  images = re.findall(r'base64,([^"]+)', plotted(plots))
  found = r">([^<>]+)</text>|stroke: (#\w+); stroke-width: 1.5"
  return [re.findall(found, base64.b64decode(image).decode()) for image in images]


def test_a_chart_keeps_nothing_of_the_one_before():
  crowded = Plot("$loss$", "tokens", {f"run {n}": [(0, n), (1e9, 50 * n)] for n in range(5)})
  small = Plot("λ", "step", {"training": [(1, 0.25), (2, float("nan")), (3, 0.5)]})
  single = Plot("score", "step", {"evaluation": [(4, 2.0)]})
  together = words_of([crowded, small, single])
  assert together == [words_of([plot])[0] for plot in (crowded, small, single)]
  assert {("$loss$", ""), ("run 4", ""), ("", "#1f77b4")} < set(together[0])


def test_a_long_curve_keeps_its_ends_and_every_spike():
  points = [(step, {4321: 50.0, 77_777: -9.0}.get(step, 1 / step)) for step in range(1, 100_001)]
  shown = list(map(tuple, _thinned(points).tolist()))
  assert len(shown) < 2100 and shown == sorted(shown) and set(shown) < set(points)
  assert {points[0], points[-1], (4321, 50), (77_777, -9)} < set(shown)
