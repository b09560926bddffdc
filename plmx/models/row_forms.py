"""From `model.row_kernels` to the function that ends each sublayer."""

from collections.abc import Callable

from plmx.kernels import rowwise, selection
from plmx.models.config import EncoderConfig

_LEAST_COLUMNS = 128
_TRIAL_ROWS = (32, 512)  # So many that memory, not the launch, takes the time.


def _fused() -> Callable:
  from plmx.kernels.rowwise_fused import fused_add_and_norm  # Pallas is slow to import.

  return fused_add_and_norm


def add_and_norm_function(config: EncoderConfig) -> Callable:
  """An `auto` that nobody has settled is the portable form."""
  return _fused() if config.row_kernels == "fused" else rowwise.add_and_norm


def choose_row_kernels(config: EncoderConfig) -> tuple[str, str]:
  """The value of `model.row_kernels` for this device, and the reason for it."""
  if config.row_kernels == "xla":
    return "xla", "as set"
  if config.row_kernels == "auto" and config.hidden_size % _LEAST_COLUMNS:
    return "xla", f"the fused kernel is for widths that are a multiple of {_LEAST_COLUMNS}"

  def judge() -> selection.Verdict:
    shape = (*_TRIAL_ROWS, config.hidden_size)
    trial = selection.row_trial(shape, config.dtype, config.dropout, config.norm_epsilon)
    return selection.judge(trial, _fused(), rowwise.add_and_norm)

  return selection.choose("model.row_kernels", config.row_kernels, judge)
