"""From `model.attention` to an attention function."""

from typing import Any

from plmx import plugins
from plmx.errors import Error, suggestion
from plmx.kernels import mesh, selection
from plmx.kernels.attention import Attention, reference_attention, xla_attention
from plmx.kernels.two_stream import TwoStreamAttention, reference_two_stream, xla_two_stream
from plmx.models.config import EncoderConfig

_NAMES = ("auto", "fused", "xla", "reference")
_TRIAL_ROWS = 16  # Enough to fill a GPU, while the XLA form's [B, H, L, L] arrays stay small.
_TRIAL_LENGTH = 1024


def two_stream_function(config: EncoderConfig) -> TwoStreamAttention:
  if config.attention not in ("auto", "xla", "reference"):
    raise Error(
      f"model.encoder={config.encoder} has only the forms xla and reference, but model.attention "
      f"is {config.attention}. Set model.attention=auto."
    )
  return reference_two_stream if config.attention == "reference" else xla_two_stream


def attention_function(config: EncoderConfig) -> Attention:
  """The function that a layer calls. An `auto` that nobody has settled is the portable form."""
  form = config.attention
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
    from plmx.kernels.attention_fused import fused_attention  # Pallas is slow to import.

    return fused_attention
  return reference_attention if form == "reference" else xla_attention


def choose_attention(config: EncoderConfig, length: int) -> tuple[Any, str]:
  """The value of `model.attention` for this device, and the reason for it."""
  form = config.attention
  if form not in ("auto", "fused"):
    return form, "as set"
  if config.positions.relative == "learned":
    return "reference", "learned relative positions have no other form"
  if config.has_two_streams:
    return "xla", "two-stream attention has no fused kernel"

  def judge() -> selection.Verdict:
    from plmx.kernels.attention_fused import fused_attention

    shape = (_TRIAL_ROWS, min(length, _TRIAL_LENGTH), config.num_heads, config.head_size)
    rate = config.attention_dropout
    trial = selection.attention_trial(shape, config.dtype, config.sinusoids, rate)
    return selection.judge(trial, fused_attention, xla_attention)

  if mesh.platform() == "tpu":
    from plmx.kernels.attention_tpu import LONGEST

    if length + config.prompt_length > LONGEST:
      reason = f"the TPU kernel takes rows of up to {LONGEST:,} tokens"
      if form == "fused":
        raise Error(f"model.attention is fused, but {reason}. Set model.attention=auto.")
      return "xla", reason
  return selection.choose("model.attention", form, judge, ("gpu", "tpu"))
