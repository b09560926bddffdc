"""`plmx evaluate`.

A model with a fine-tuned head is scored by its `Kind`. Any other way to score a model is a module
here, named as its `--task` and holding `evaluate(request) -> dict`.
"""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from plmx.data.task_files.records import Options
from plmx.errors import Error
from plmx.inference.model import Model
from plmx.inference.predict import Predictor
from plmx.interop import graph_run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  source: str  # MODEL, as it was given.
  load: Callable[[], Model]
  data: str
  options: Options
  changes: Mapping[str, Any]  # To the settings that the model carries.
  pooling: str | None


def evaluate(task: str | None, request: Request) -> dict[str, Any]:
  is_graph = graph_run.is_graph_run(request.source)  # It has no encoder to load.
  task_or_own = task or ("transe" if is_graph else request.load().head.task)
  if task_or_own in [found.name for found in pkgutil.iter_modules(__path__)]:
    return importlib.import_module(f"{__name__}.{task_or_own}").evaluate(request)
  predictor = Predictor(request.load(), task, request.changes)
  if request.pooling:
    raise Error(
      f"--pooling means nothing to {predictor.kind.name}, which has a head. Leave it out."
    )
  return predictor.evaluate_file(request.data, request.options)
