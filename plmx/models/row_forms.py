"""From `model.row_kernels` to the functions that run between the matrix products."""

from plmx.kernels import selection
from plmx.kernels.rowwise import RowKernels
from plmx.models.config import EncoderConfig

_LEAST_COLUMNS = 128
_TRIAL_ROWS = (32, 512)  # So many that memory, not the launch, takes the time.


def _fused() -> RowKernels:
  from plmx.kernels.gelu_fused import fused_bias_and_gelu  # Pallas is slow to import.
  from plmx.kernels.rowwise_fused import fused_add_and_norm

  return RowKernels(fused_add_and_norm, fused_bias_and_gelu)


def row_kernels(config: EncoderConfig) -> RowKernels:
  """An `auto` that nobody has settled is the portable form."""
  return _fused() if config.row_kernels == "fused" else RowKernels()


def choose_row_kernels(config: EncoderConfig) -> tuple[str, str]:
  """The value of `model.row_kernels` for this device, and the reason for it."""
  if config.row_kernels == "xla":
    return "xla", "as set"
  if config.row_kernels == "auto" and (config.hidden_size | config.mlp_size) % _LEAST_COLUMNS:
    return "xla", f"the fused kernel is for widths that are a multiple of {_LEAST_COLUMNS}"

  def judge() -> selection.Verdict:
    shape = (*_TRIAL_ROWS, config.hidden_size)
    trial = selection.row_trial(
      shape, config.dtype, config.dropout, config.norm_epsilon, config.has_tanh_gelu
    )
    return selection.judge(trial, _fused(), RowKernels())

  return selection.choose("model.row_kernels", config.row_kernels, judge)
