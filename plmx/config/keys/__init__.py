"""Every config key. Each module here holds one group of them, as `SETTINGS`."""

import functools
import importlib
import pkgutil

from plmx.config.setting import Setting


@functools.cache
def all_settings() -> dict[str, Setting]:
  groups = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
  return {key: setting for group in groups for key, setting in group.SETTINGS.items()}
