"""The table of back ends, and from `model.attention` and `model.row_kernels` to their functions.

An `auto` that nobody has resolved means the portable back end, which runs on any device.
"""

import dataclasses
import functools
import importlib
import math
import pkgutil
from collections.abc import Callable
from typing import Any

from plmx import plugins
from plmx.errors import Error, suggestion
from plmx.kernels import mesh, selection
from plmx.kernels.attention import Biases, add_biases
from plmx.kernels.rowwise import RowKernels
from plmx.kernels.tiling import DEFAULT, TUNINGS, Tuning
from plmx.models.config import EncoderConfig

_AMPERE = 80
_LEAST_COLUMNS = 128
_ATTENTION_TRIAL = (16, 1024)  # Enough to fill a GPU, while XLA's [B, H, L, L] arrays stay small.
_ROW_TRIAL = (32, 512)  # So many tokens that memory, not the launch, takes the time.


@dataclasses.dataclass(frozen=True)
class Backend:
  name: str  # Its value of `model.attention`.
  function: str  # Below `plmx.kernels`.
  positions: tuple[str | None, ...]  # The values of `Positions.relative` that it serves.
  device: str | None = None  # With None it runs anywhere. A CPU runs a GPU's kernel interpreted.
  tunings: tuple[Tuning, ...] = ()
  dropout: bool = True
  window: bool = True
  float32: bool = True
  deterministic: bool = True
  most_keys: int | None = None  # With more, a TPU v4's fast memory overflows.
  head_sizes: range | None = None
  needs_biases_added: bool = True  # False if it adds them itself, or its encoder has none.
  trial: Callable[..., selection.Trial] = selection.attention_trial  # Fits its signature.

  def unsupported_reason(
    self, config: EncoderConfig, length: int, deterministic: bool, tuning: Tuning
  ) -> str | None:
    """Why it cannot serve on this device, whatever a trial would show."""
    adds_atomically = tuning in self.tunings and tuning.backward == 1
    if self.device == "gpu" and (reason := _no_gpu_kernels_reason()):
      return reason
    if config.attention_dropout and not self.dropout:
      return "it has no attention dropout"
    if any(config.windows) and not self.window:
      return "it has no window"
    if config.dtype == "float32" and not self.float32:
      return "it takes only 16-bit types"
    if deterministic and (adds_atomically or not self.deterministic):
      return "it adds gradients in any order, and deterministic is set"
    if self.most_keys and length + config.prompt_length > self.most_keys:
      return f"it takes rows of up to {self.most_keys:,} tokens"
    if self.head_sizes and config.head_size not in self.head_sizes:
      return f"it takes no heads of {config.head_size}"
    if config.attention == "auto" and self.device not in (None, mesh.platform()):
      return f"it needs a {str(self.device).upper()}"
    return None

  def load(self, tuning: Tuning = DEFAULT) -> Callable:
    """Imported only now, since Pallas is slow to import and Triton is optional."""
    if ".triton." in self.function:
      _require_triton()
    function = pkgutil.resolve_name(f"plmx.kernels{self.function}")
    if self.tunings:
      function = functools.partial(function, tuning=tuning)
    return _adding_biases(function) if self.needs_biases_added else function


_BERT = (None, "sinusoid")  # And NEZHA.
_ANY_BERT = (*_BERT, "learned")  # All that a user's own function is asked to handle.
_TWO_LOOPS = tuple(tuning for tuning in TUNINGS.values() if tuning.backward == 2)
_for_xlnet = functools.partial(
  Backend,
  positions=("projected",),
  window=False,
  needs_biases_added=False,
  trial=selection.xlnet_trial,
)

# A plan takes the first that can serve. A run times all the kernels that can.
BACKENDS = (
  Backend("fused", ".pallas.tpu_attention:attend", _BERT, "tpu", most_keys=2048),
  Backend("fused", ".triton.attention:attend", _BERT, "gpu", _TWO_LOOPS, needs_biases_added=False),
  Backend(
    "pallas", ".pallas.gpu_attention:attend", _BERT, "gpu", (*TUNINGS.values(),), window=False
  ),
  Backend(
    "cudnn",
    ".attention:cudnn_attention",
    (None,),
    "gpu",
    dropout=False,
    float32=False,
    deterministic=False,
    head_sizes=range(8, 129, 8),
  ),
  Backend("xla", ".attention:xla_attention", _BERT),
  Backend("reference", ".attention:reference_attention", (*_ANY_BERT, "bucketed", "disentangled")),
  _for_xlnet("fused", ".triton.xlnet:attend", device="gpu", tunings=_TWO_LOOPS),
  _for_xlnet("xla", ".xlnet:xla_two_stream"),
  _for_xlnet("reference", ".xlnet:reference_two_stream"),
)
NAMES = tuple(dict.fromkeys(backend.name for backend in BACKENDS))


def for_positions(positions: str | None) -> dict[str, Backend]:
  """By name, with the fastest kinds first."""
  found: dict[str, Backend] = {}
  for backend in BACKENDS:
    if positions in backend.positions and (backend.device != "tpu" or mesh.platform() == "tpu"):
      found.setdefault(backend.name, backend)
  return found


def _no_gpu_kernels_reason() -> str | None:
  if mesh.platform() == "tpu":
    return "it has no kernel for a TPU"
  if mesh.platform() == "gpu" and mesh.compute_capability() < _AMPERE:
    return "it needs an NVIDIA GPU from the A100's generation on"
  return None


def _require_triton() -> None:
  try:
    importlib.import_module("triton")
    if mesh.platform() == "gpu":
      importlib.import_module("jax_triton")
  except ImportError as error:
    raise Error(
      f"The fused kernels need Triton ({error}). In plmx's folder: pip install '.[cuda]'"
    ) from None


def _adding_biases(attention: Callable) -> Callable:
  """An attention function that also takes the biases of its queries, keys and values."""

  def attend(
    query: Any, key: Any, value: Any, *rest: Any, biases: Biases | None = None, **options: Any
  ) -> Any:
    return attention(*add_biases((query, key, value), biases), *rest, **options)

  return attend


def _portable(config: EncoderConfig) -> Backend:
  backends = for_positions(config.positions.relative).values()
  return next(backend for backend in backends if backend.device is None)


def _tuning(config: EncoderConfig) -> Tuning:
  if config.attention_tuning not in (known := ("search", *TUNINGS)):
    raise Error(
      f"model.attention_tuning is {config.attention_tuning!r}. Choose from: {', '.join(known)}."
    )
  return TUNINGS.get(config.attention_tuning, DEFAULT)


def attention_function(config: EncoderConfig) -> Callable:
  """What a layer calls. One with the reference's signature also takes `biases`."""
  name, tuning = config.attention, _tuning(config)
  backends = for_positions(config.positions.relative)
  if name == "auto":
    return _portable(config).load(tuning)
  if isinstance(name, str) and name in backends:
    return backends[name].load(tuning)
  if plugins.is_custom(name) and config.positions.relative in _ANY_BERT:
    return _adding_biases(plugins.load_custom("model.attention", name))
  if name not in NAMES and not plugins.is_custom(name):
    raise Error(
      f"model.attention is {name!r}, which plmx does not have. "
      f"{suggestion(str(name), ('auto', *NAMES))} Your own is module:name."
    )
  raise Error(
    f"model.attention is {name}, but model.encoder={config.encoder} runs only on: "
    f"{', '.join(backends)}. Set model.attention=auto."
  )


def attention_trial(config: EncoderConfig, rows: int, length: int) -> selection.Trial:
  shape = rows, length, config.num_heads, config.head_size
  options = {"window": config.block.window} if any(config.windows) else {}
  trial = _portable(config).trial
  return trial(shape, config.dtype, config.sinusoids, config.attention_dropout, **options)


def candidates(
  config: EncoderConfig, length: int, deterministic: bool = False
) -> list[selection.Candidate]:
  """The kernels that the settings allow, each with the tunings that they allow."""
  found = []
  for backend in for_positions(config.positions.relative).values():
    if backend.device is None or config.attention not in ("auto", backend.name):
      continue
    searched = backend.tunings if config.attention_tuning == "search" else ()
    for tuning in searched or [_tuning(config)]:
      reason = backend.unsupported_reason(config, length, deterministic, tuning)
      load = functools.partial(backend.load, tuning)
      found.append(selection.Candidate(backend.name, load, reason, tuning))
  return found


def choose_attention(
  config: EncoderConfig, length: int, deterministic: bool = False
) -> tuple[str | Callable, Tuning, str]:
  """The values of `model.attention` and its tuning for this device, and the reason for them."""
  portable, kernels = _portable(config), candidates(config, length, deterministic)
  if not kernels and config.attention == "auto":
    return portable.name, _tuning(config), "its only back end"
  if not kernels:
    return config.attention, _tuning(config), "as set"
  rows, longest = _ATTENTION_TRIAL
  trial = functools.partial(attention_trial, config, rows, min(length, longest))
  asked = str(config.attention)
  chosen, reason = selection.choose("model.attention", asked, kernels, portable.load(), trial)
  if chosen is None:
    return portable.name, _tuning(config), reason
  return chosen.name, chosen.tuning, reason


def fused_row_kernels() -> RowKernels:
  _require_triton()
  from plmx.kernels.triton import gelu, norm

  return RowKernels(norm.add_and_norm, gelu.bias_and_gelu, norm.layer_norm, norm.pre_norm)


def row_kernels(config: EncoderConfig) -> RowKernels:
  return fused_row_kernels() if config.row_kernels == "fused" else RowKernels()


def row_trial(config: EncoderConfig, rows: int, length: int) -> selection.Trial:
  shape = rows, length, config.hidden_size
  return selection.row_trial(
    shape,
    config.dtype,
    config.dropout,
    config.norm_epsilon,
    config.has_tanh_gelu,
    pre_norm=config.block.norm == "pre",
    gated=config.block.mlp == "gated",
  )


def choose_row_kernels(config: EncoderConfig) -> tuple[str, str]:
  """The value of `model.row_kernels` for this device, and the reason for it."""
  asked = config.row_kernels
  if asked == "xla":
    return "xla", "as set"
  unsupported_reason = _no_gpu_kernels_reason()
  if asked == "auto" and mesh.platform() != "gpu":
    unsupported_reason = "it needs a GPU"
  elif asked == "auto" and math.gcd(config.hidden_size, config.mlp_size) % _LEAST_COLUMNS:
    unsupported_reason = f"it is for widths that are a multiple of {_LEAST_COLUMNS}"
  fused = selection.Candidate("fused", fused_row_kernels, unsupported_reason)
  trial = functools.partial(row_trial, config, *_ROW_TRIAL)
  chosen, reason = selection.choose("model.row_kernels", asked, [fused], RowKernels(), trial)
  return "xla" if chosen is None else chosen.name, reason
