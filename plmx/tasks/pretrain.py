"""Pretraining on raw text, with the objective that `task.objective` names."""

from typing import Any

from plmx import plugins
from plmx.tasks.base import Task


def _make_task(config: Any) -> Task:
  objective = config.task.objective
  return plugins.load("task.objective", objective, "plmx.tasks.objectives", "TASK")(config)


TASK = _make_task
