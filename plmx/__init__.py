"""plmx: pretrain, fine-tune, evaluate and export text encoders with JAX.

The names in `__all__` are the Python interface; docs/interface.md says what is promised of them.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from plmx.errors import Error

if TYPE_CHECKING:
  from plmx.config.loading import get_config
  from plmx.inference.model import load
  from plmx.tasks.base import Task
  from plmx.train.run import run

__version__ = "0.1.0"
__all__ = ["Error", "Task", "get_config", "load", "run"]

# Imported on first use, so that `plmx --help` does not wait for JAX.
_HOMES = {
  "get_config": "plmx.config.loading",
  "load": "plmx.inference.model",
  "Task": "plmx.tasks.base",
  "run": "plmx.train.run",
}

# In a checkout, experiments/, data_pipelines/ and launch/ lie beside this package.
_root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
if os.path.isfile(os.path.join(_root, "setup.cfg")):
  __path__.append(_root)


def __getattr__(name: str) -> Any:
  if name not in _HOMES:
    raise AttributeError(f"module 'plmx' has no attribute {name!r}")
  return getattr(importlib.import_module(_HOMES[name]), name)
