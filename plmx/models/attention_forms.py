"""From `model.attention` to an attention function."""

import functools
from collections.abc import Callable
from typing import Any

from plmx import plugins
from plmx.errors import Error, suggestion
from plmx.kernels import backends, mesh, selection
from plmx.kernels.backends import Backend, Needs
from plmx.kernels.tuning import DEFAULT, TUNINGS, Tuning
from plmx.kernels.two_stream import TwoStreamAttention
from plmx.models.config import EncoderConfig

_TRIAL_ROWS = 16  # Enough to fill a GPU, while the XLA form's [B, H, L, L] arrays stay small.
_TRIAL_LENGTH = 1024


def _portable(config: EncoderConfig) -> Backend:
  forms = backends.for_positions(config.positions.relative).values()
  return next(backend for backend in forms if backend.device is None)


def _backend(config: EncoderConfig) -> Backend:
  """An `auto` that nobody has settled is the portable form."""
  form, forms = config.attention, backends.for_positions(config.positions.relative)
  if form == "auto":
    return _portable(config)
  if form not in backends.NAMES and not plugins.is_custom(form):
    raise Error(
      f"model.attention is {form!r}, which plmx does not have. "
      f"{suggestion(str(form), ('auto', *backends.NAMES))} Your own is module:name."
    )
  if form not in list(forms):
    *others, last = forms
    names = f"forms {', '.join(others)} and {last}" if others else f"{last} form"
    raise Error(
      f"model.encoder={config.encoder} has only the {names}, but model.attention is {form}. "
      "Set model.attention=auto."
    )
  return forms[form]


def _tuning(config: EncoderConfig) -> Tuning:
  if config.attention_tuning not in (known := ("search", *TUNINGS)):
    raise Error(
      f"model.attention_tuning is {config.attention_tuning!r}. Choose from: {', '.join(known)}."
    )
  return TUNINGS.get(config.attention_tuning, DEFAULT)


def two_stream_function(config: EncoderConfig) -> TwoStreamAttention:
  return _backend(config).load(_tuning(config))


def attention_function(config: EncoderConfig) -> Callable:
  """The `Attention` that a layer calls, which also takes `biases`."""
  tuning = _tuning(config)
  if plugins.is_custom(config.attention) and not config.has_two_streams:
    return backends.adding_biases(plugins.load_custom("model.attention", config.attention))
  return _backend(config).load(tuning)


def trial_of(config: EncoderConfig, rows: int, length: int) -> selection.Trial:
  shape, rate = (rows, length, config.num_heads, config.head_size), config.attention_dropout
  if config.has_two_streams:
    return selection.two_stream_trial(shape, config.dtype, rate)
  return selection.attention_trial(shape, config.dtype, config.sinusoids, rate)


def candidates(
  config: EncoderConfig, length: int, deterministic: bool = False
) -> list[selection.Candidate]:
  """The kernels that the settings allow, each with the tunings that they allow."""
  needs = Needs(
    positions=config.positions.relative,
    keys=length + config.prompt_length,
    head_size=config.head_size,
    dtype=config.dtype,
    dropout=config.attention_dropout > 0,
    deterministic=deterministic,
  )
  found = []
  for backend in backends.for_positions(needs.positions).values():
    if backend.device is None or config.attention not in ("auto", backend.name):
      continue
    searched = backend.tunings if config.attention_tuning == "search" else ()
    for tuning in searched or [_tuning(config)]:
      obstacle = backend.obstacle(needs)
      if deterministic and tuning in backend.tunings and tuning.backward == 1:
        obstacle = "it adds gradients in any order, and deterministic is set"
      if config.attention == "auto" and backend.device != mesh.platform():
        obstacle = obstacle or f"it needs a {backend.device.upper()}"
      load = functools.partial(backend.load, tuning)
      found.append(selection.Candidate(backend.name, load, obstacle, tuning))
  return found


def choose_attention(
  config: EncoderConfig, length: int, deterministic: bool = False
) -> tuple[Any, Tuning, str]:
  """The values of `model.attention` and its tuning for this device, and the reason for them."""
  portable, kernels = _portable(config), candidates(config, length, deterministic)
  if not kernels:
    is_auto = config.attention == "auto"
    form, reason = (portable.name, "its only form") if is_auto else (config.attention, "as set")
    return form, _tuning(config), reason
  chosen, reason = selection.choose(
    "model.attention",
    config.attention,
    kernels,
    portable.load(DEFAULT),
    lambda: trial_of(config, _TRIAL_ROWS, min(length, _TRIAL_LENGTH)),
  )
  if chosen is None:
    return portable.name, _tuning(config), reason
  return chosen.name, chosen.tuning, reason
