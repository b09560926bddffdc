"""From `model.attention` to an attention function."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax

from plmx import plugins
from plmx.errors import Error, suggestion
from plmx.kernels import mesh, selection
from plmx.kernels.attention import Attention, reference_attention, xla_attention
from plmx.kernels.tuning import DEFAULT, TUNINGS, Tuning
from plmx.kernels.two_stream import TwoStreamAttention, reference_two_stream, xla_two_stream
from plmx.models.config import EncoderConfig

_NAMES = ("auto", "fused", "xla", "reference")
_TRIAL_ROWS = 16  # Enough to fill a GPU, while the XLA form's [B, H, L, L] arrays stay small.
_TRIAL_LENGTH = 1024


def two_stream_function(config: EncoderConfig) -> TwoStreamAttention:
  if config.attention not in _NAMES:
    raise Error(
      f"model.encoder={config.encoder} has only the forms fused, xla and reference, but "
      f"model.attention is {config.attention}. Set model.attention=auto."
    )
  if config.attention == "fused":
    from plmx.kernels.two_stream_fused import fused_two_stream  # Pallas is slow to import.

    return fused_two_stream
  return reference_two_stream if config.attention == "reference" else xla_two_stream


def _fused(tuning: Tuning) -> Attention:
  from plmx.kernels.attention_fused import fused_attention

  return functools.partial(fused_attention, tuning=tuning)


def attention_function(config: EncoderConfig) -> Attention:
  """The function that a layer calls. An `auto` that nobody has settled is the portable form."""
  form = config.attention
  if config.attention_tuning not in (known := ("search", *TUNINGS)):
    raise Error(
      f"model.attention_tuning is {config.attention_tuning!r}. Choose from: {', '.join(known)}."
    )
  if config.has_two_streams:
    two_stream_function(config)  # Refuses a form that it lacks.
  if plugins.is_custom(form):
    return plugins.load_custom("model.attention", form)
  if form not in _NAMES:
    raise Error(
      f"model.attention is {form!r}, which plmx does not have. {suggestion(str(form), _NAMES)} "
      "Your own is module:name."
    )
  if config.positions.relative == "learned":
    if form in ("fused", "xla"):
      raise Error(
        f"model.encoder={config.encoder} has only the reference form, but model.attention is "
        f"{form}. Set model.attention=auto."
      )
    return reference_attention
  if form == "fused":
    return _fused(TUNINGS.get(config.attention_tuning, DEFAULT))
  return reference_attention if form == "reference" else xla_attention


def _trial_shape(config: EncoderConfig, length: int) -> tuple[int, int, int, int]:
  return _TRIAL_ROWS, min(length, _TRIAL_LENGTH), config.num_heads, config.head_size


def _judge(
  config: EncoderConfig, length: int, tunings: Iterable[Tuning]
) -> list[selection.Verdict]:
  shape, rate = _trial_shape(config, length), config.attention_dropout
  trial = functools.cache(selection.attention_trial(shape, config.dtype, config.sinusoids, rate))
  return [selection.judge(trial, _fused(tuning), xla_attention) for tuning in tunings]


def _obstacle(config: EncoderConfig, length: int, deterministic: bool) -> str | None:
  """Why the fused form cannot serve, whatever its trial would show."""
  adds_atomically = config.has_two_streams or TUNINGS[config.attention_tuning].backward == 1
  if deterministic and adds_atomically:
    return "this kernel adds gradients in any order, and deterministic is set"
  if mesh.platform() == "tpu":
    from plmx.kernels.attention_tpu import LONGEST

    if config.has_two_streams:
      return "two-stream attention has no TPU kernel"
    if length + config.prompt_length > LONGEST:
      return f"the TPU kernel takes rows of up to {LONGEST:,} tokens"
  return None


def choose_tuning(config: EncoderConfig, length: int, deterministic: bool) -> str:
  """The value of `model.attention_tuning` for this device."""
  if config.attention_tuning != "search":
    return config.attention_tuning
  if jax.default_backend() != "gpu" or config.has_two_streams:
    return DEFAULT.name
  tried = [tuning for tuning in TUNINGS.values() if tuning.backward == 2 or not deterministic]
  seconds = [verdict.seconds for verdict in _judge(config, length, tried)]
  return tried[seconds.index(min(seconds))].name


def choose_attention(
  config: EncoderConfig, length: int, deterministic: bool = False
) -> tuple[Any, str]:
  """The value of `model.attention` for this device, and the reason for it."""
  form = config.attention
  if form not in ("auto", "fused"):
    return form, "as set"
  if config.positions.relative == "learned":
    return "reference", "learned relative positions have no other form"
  if reason := _obstacle(config, length, deterministic):
    if form == "fused":
      raise Error(f"model.attention is fused, but {reason}. Set model.attention=auto.")
    return "xla", reason

  def judge() -> selection.Verdict:
    if not config.has_two_streams:
      return _judge(config, length, [TUNINGS[config.attention_tuning]])[0]
    shape = _trial_shape(config, length)
    trial = selection.two_stream_trial(shape, config.dtype, config.attention_dropout)
    fused = two_stream_function(dataclasses.replace(config, attention="fused"))
    return selection.judge(trial, fused, xla_two_stream)

  return selection.choose("model.attention", form, judge, ("gpu", "tpu"))
