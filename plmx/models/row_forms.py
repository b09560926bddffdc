"""From `model.row_kernels` to the functions that run between the matrix products."""

from plmx.kernels import backends, mesh, selection
from plmx.kernels.rowwise import RowKernels
from plmx.models.config import EncoderConfig

_LEAST_COLUMNS = 128
_TRIAL_ROWS = (32, 512)  # So many that memory, not the launch, takes the time.


def fused() -> RowKernels:
  backends.require_triton()
  from plmx.kernels.triton import gelu, norm

  return RowKernels(norm.add_and_norm, gelu.bias_and_gelu, norm.layer_norm)


def row_kernels(config: EncoderConfig) -> RowKernels:
  """An `auto` that nobody has settled is the portable form."""
  return fused() if config.row_kernels == "fused" else RowKernels()


def trial_of(config: EncoderConfig, rows: int, length: int) -> selection.Trial:
  shape = rows, length, config.hidden_size
  return selection.row_trial(
    shape, config.dtype, config.dropout, config.norm_epsilon, config.has_tanh_gelu
  )


def choose_row_kernels(config: EncoderConfig) -> tuple[str, str]:
  """The value of `model.row_kernels` for this device, and the reason for it."""
  if config.row_kernels == "xla":
    return "xla", "as set"
  obstacle = backends.obstacle_to_gpu_kernels()
  if config.row_kernels == "auto" and mesh.platform() != "gpu":
    obstacle = "it needs a GPU"
  elif config.row_kernels == "auto" and (config.hidden_size | config.mlp_size) % _LEAST_COLUMNS:
    obstacle = f"it is for widths that are a multiple of {_LEAST_COLUMNS}"
  chosen, reason = selection.choose(
    "model.row_kernels",
    config.row_kernels,
    [selection.Candidate("fused", fused, obstacle)],
    RowKernels(),
    lambda: trial_of(config, *_TRIAL_ROWS),
  )
  return "xla" if chosen is None else chosen.name, reason
