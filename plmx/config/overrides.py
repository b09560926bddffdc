"""`--config.KEY=VALUE` flags."""

import ast
from collections.abc import Sequence
from typing import Any

from plmx.config.flat import flatten
from plmx.errors import LITERAL_FAULTS, Error, suggestion

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false"}
# Setting one of these on the command line unsets the experiment's choice of the other.
_ALTERNATIVES = ({"optimizer.warmup_steps", "optimizer.warmup_fraction"},)


def _literal(text: str) -> Any:
  try:
    return ast.literal_eval(text.strip())
  except LITERAL_FAULTS:
    return text.strip()


def _parse(key: str, text: str, kind: type) -> Any:
  if text == "None":
    return None
  try:
    if kind is bool:
      return _BOOLEANS[text.lower()]
    if kind is int:
      return int(float(text)) if "e" in text.lower() and float(text).is_integer() else int(text)
    if kind is float:
      return float(text)
  except (KeyError, ValueError):
    raise Error(f"--config.{key} needs {_WORDS[kind]}, but got {text!r}.") from None
  if kind in (tuple, list):
    return kind(_literal(item) for item in text.strip("()[]").split(",") if item.strip())
  return text


def _split_flags(flags: Sequence[str]) -> dict[str, str | None]:
  """Each key and its text, from `--config.a=1`, `--config.a 1`, `--config.a` or `--noconfig.a`."""
  texts: dict[str, str | None] = {}
  waiting = None
  for flag in flags:
    if flag.startswith("--config."):
      key, equals, text = flag.removeprefix("--config.").partition("=")
      texts[key], waiting = (text, None) if equals else (None, key)
    elif flag.startswith("--noconfig."):
      texts[flag.removeprefix("--noconfig.")], waiting = "false", None
    elif waiting and not flag.startswith("--"):
      texts[waiting], waiting = flag, None
    else:
      raise Error(f"Unknown argument {flag}. A setting is written --config.KEY=VALUE; see --help.")
  return texts


def apply_flags(config: Any, flags: Sequence[str]) -> None:
  """Changes `config` in place."""
  known, texts = flatten(config), _split_flags(flags)
  for key, text in texts.items():
    if key not in known:
      same_name = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
      offer = f"Did you mean {same_name[0]}?" if same_name else suggestion(key, known)
      raise Error(f"--config.{key} is not a setting of this experiment. {offer}")
    group, _, name = key.rpartition(".")
    node = config[group] if group else config
    kind = node.get_type(name)
    if text is None and kind is not bool:
      raise Error(f"--config.{key} has no value. Write --config.{key}=VALUE.")
    node[name] = True if text is None else _parse(key, text, kind)
  for keys in _ALTERNATIVES:
    if any(config[key] is not None for key in keys & texts.keys()):
      config.update_from_flattened_dict(dict.fromkeys(keys - texts.keys()))
