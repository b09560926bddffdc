"""Prints docs/config.md from the settings themselves: `make docs`."""

import importlib
import pkgutil
from collections.abc import Iterator

from plmx.config import keys

_INTRODUCTION = """# Config keys

<!-- Written by `make docs` from plmx/config/keys. -->

Set a key in an experiment file, or as `--config.KEY=VALUE`. These are the defaults before an
experiment changes them. A resumed run may change the keys marked ↻, and no others."""


def lines() -> Iterator[str]:
  yield _INTRODUCTION
  for found in pkgutil.iter_modules(keys.__path__):
    group = importlib.import_module(f"{keys.__name__}.{found.name}")
    yield f"\n## {found.name.replace('_', ' ').capitalize()}\n\n{group.__doc__}\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for key, setting in group.SETTINGS.items():
      default = "unset" if setting.default is None else f"`{setting.default}`"
      rule = f" It must be {setting.rule.words}." if setting.rule else ""
      yield f"| `{key}`{' ↻' * setting.may_change} | {default} | {setting.meaning}{rule} |"


if __name__ == "__main__":
  print("\n".join(lines()))
