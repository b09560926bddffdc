"""A run in a few words, for the terminal and for the top of its report."""

from collections.abc import Mapping
from typing import Any

_MOST_SCORES = 3


def duration(seconds: float) -> str:
  for unit, size in (("years", 365.25 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
    if seconds >= 2 * size:
      return f"{seconds / size:.1f} {unit}"
  return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def rounded(score: float | None) -> str:
  return "not defined" if score is None or score != score else f"{score:.3f}"


def main_scores(scores: Mapping[str, Any], best_by: str | None) -> list[str]:
  """The names of the few that say most, the headline first. Counts and a loss's parts are none."""
  names = [
    key.removeprefix("eval/")
    for key, value in scores.items()
    if key.startswith("eval/") and not isinstance(value, int) and not key.endswith("loss")
  ]
  first = [best_by] if f"eval/{best_by}" in scores and best_by else []
  chosen = list(dict.fromkeys([*first, *names]))[:_MOST_SCORES]
  return list(dict.fromkeys([*chosen, "loss"])) if "eval/loss" in scores else chosen


def model(settings: Mapping[str, Any], parameters: int | None) -> str:
  """As in "a new nezha (1,000 parameters)". The `settings` are by dotted key."""
  name = settings.get("init_from") or f"a new {settings.get('model.encoder') or 'model'}"
  return f"{name} ({parameters:,} parameters)" if parameters else str(name)


def data(settings: Mapping[str, Any]) -> str:
  if "data.path" not in settings:
    return "the task's own data"
  path = settings["data.path"] or "the built-in sample"
  return ", ".join(map(str, path)) if isinstance(path, list | tuple) else str(path)


def length(settings: Mapping[str, Any], train_rows: int | None) -> str:
  steps, size = settings.get("steps", 0), settings.get("batch_size", 0)
  words = f"{steps:,} steps of {size:,} rows"
  if train_rows:
    words += f", which is {steps * size / train_rows:,.2f} passes over its {train_rows:,} rows"
  return words
