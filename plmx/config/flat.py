"""A config as a flat mapping from dotted keys, and as plain JSON values."""

import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from plmx import plugins


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
  flat: dict[str, Any] = {}
  for name, value in config.items():
    is_group = isinstance(value, ConfigDict | Mapping)
    flat |= flatten(value, f"{prefix}{name}.") if is_group else {f"{prefix}{name}": value}
  return flat


def to_plain(value: Any) -> Any:
  """What config.json holds for a config, or for one of its values."""
  if isinstance(value, ConfigDict | Mapping):
    return {name: to_plain(item) for name, item in value.items()}
  if isinstance(value, list | tuple):
    return [to_plain(item) for item in value]
  if isinstance(value, os.PathLike):
    return os.fspath(value)
  return value if isinstance(value, str | int | float | None) else plugins.name_of(value)
