"""Sends a run's logged steps to Weights & Biases or MLflow. Their own variables say where to."""

import contextlib
import importlib
import math
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from plmx import files, hosts, log
from plmx.checkpoints import layout
from plmx.checkpoints.run_folder import RunFolder
from plmx.config.defaults import Config
from plmx.config.flat import flatten, to_plain
from plmx.errors import Error

Callback = Callable[[int, dict[str, float]], object]
Session = Iterator[tuple[str, Callback]]  # Yields the tracker's id of the run, and how to log.


@contextlib.contextmanager
def _wandb(wandb: Any, name: str, settings: dict[str, Any], run_id: str | None) -> Session:
  run_id = run_id or uuid.uuid4().hex
  with wandb.init(id=run_id, name=name, config=settings, resume="allow") as run:
    # Its own count of steps never goes back, as a resumed run's may.
    run.define_metric("*", step_metric="step")
    yield run_id, lambda step, metrics: run.log({"step": step, **metrics})


@contextlib.contextmanager
def _mlflow(mlflow: Any, name: str, settings: dict[str, Any], run_id: str | None) -> Session:
  with mlflow.start_run(run_id, run_name=name, nested=True) as run:
    if not run_id:  # It refuses to change one.
      mlflow.log_params(settings)
    yield run.info.run_id, lambda step, metrics: mlflow.log_metrics(metrics, step)


_TRACKERS = {"wandb": _wandb, "mlflow": _mlflow}


def require(name: str | None) -> Any:
  """The tracker's package, if the run has one."""
  try:
    return name and importlib.import_module(name)
  except ImportError:
    raise Error(f"tracker is {name}, which is not installed. Run: pip install {name}") from None


@contextlib.contextmanager
def tracking(config: Config, folder: RunFolder) -> Iterator[Callback]:
  """A resumed run goes on with its entry there. Once it has begun, no fault there stops the run."""
  name, path = config.tracker, folder.local / layout.TRACKERS
  if not name or not hosts.is_leader():
    yield lambda step, metrics: None
    return
  ids = files.read_object(path) if path.exists() else {}
  about = folder.root.name, flatten(to_plain(config)), ids.get(name)
  with contextlib.ExitStack() as stack:
    try:
      ids[name], send = stack.enter_context(_TRACKERS[name](require(name), *about))
    except Exception as error:  # Each tracker has many types.
      raise Error(
        f"tracker is {name}, which cannot start the run ({error}). Log in to it, or unset tracker."
      ) from None
    files.write_json(path, ids)

    def callback(step: int, metrics: dict[str, float]) -> None:
      try:
        send(step, {key: value for key, value in metrics.items() if math.isfinite(value)})
      except Exception as error:
        log.warn(f"Step {step} did not reach {name} ({error}). It is in metrics.jsonl.")

    yield callback
