"""The table of attention back ends: what each supports, and where its function is."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from plmx.errors import Error
from plmx.kernels import mesh
from plmx.kernels.attention import Biases, add_biases
from plmx.kernels.tuning import TUNINGS, Tuning

_AMPERE = 80


class Needs(NamedTuple):
  """What a run asks of its attention."""

  positions: str | None  # As `Positions.relative`.
  keys: int = 0
  head_size: int = 64
  dtype: str = "bfloat16"
  dropout: bool = False
  window: bool = False
  deterministic: bool = False


@dataclasses.dataclass(frozen=True)
class Backend:
  name: str  # Its value of `model.attention`.
  function: str  # Below `plmx.kernels`.
  positions: tuple[str | None, ...]
  device: str | None = None  # With None it runs anywhere. A CPU runs a GPU's kernel interpreted.
  tunings: tuple[Tuning, ...] = ()
  dropout: bool = True
  window: bool = True
  float32: bool = True
  deterministic: bool = True
  most_keys: int | None = None  # With more, a TPU v4's fast memory overflows.
  head_sizes: range | None = None
  needs_biases_added: bool = True  # False if it adds them itself, or its encoder has none.

  def obstacle(self, needs: Needs) -> str | None:
    """Why it cannot serve on this device, whatever a trial would show."""
    if self.device == "gpu" and (reason := obstacle_to_gpu_kernels()):
      return reason
    if needs.dropout and not self.dropout:
      return "it has no attention dropout"
    if needs.window and not self.window:
      return "it has no window"
    if needs.dtype == "float32" and not self.float32:
      return "it takes only 16-bit types"
    if needs.deterministic and not self.deterministic:
      return "it adds gradients in any order, and deterministic is set"
    if self.most_keys and needs.keys > self.most_keys:
      return f"it takes rows of up to {self.most_keys:,} tokens"
    if self.head_sizes and needs.head_size not in self.head_sizes:
      return f"it takes no heads of {needs.head_size}"
    return None

  def load(self, tuning: Tuning) -> Callable:
    """Imported only now, since Pallas is slow to import and Triton is optional."""
    if ".triton." in self.function:
      require_triton()
    function = pkgutil.resolve_name(f"plmx.kernels{self.function}")
    if self.tunings:
      function = functools.partial(function, tuning=tuning)
    return adding_biases(function) if self.needs_biases_added else function


def obstacle_to_gpu_kernels() -> str | None:
  if mesh.platform() == "tpu":
    return "it has no kernel for a TPU"
  if mesh.platform() == "gpu" and mesh.compute_capability() < _AMPERE:
    return "it needs an NVIDIA GPU from the A100's generation on"
  return None


def require_triton() -> None:
  try:
    importlib.import_module("triton")
    if mesh.platform() == "gpu":
      importlib.import_module("jax_triton")
  except ImportError as error:
    raise Error(
      f"The fused kernels need Triton ({error}). In plmx's folder: pip install '.[cuda]'"
    ) from None


def adding_biases(attention: Callable) -> Callable:
  """An `Attention` that also takes the biases of its queries, keys and values."""

  def attend(
    query: Any, key: Any, value: Any, *rest: Any, biases: Biases | None = None, **options: Any
  ) -> Any:
    return attention(*add_biases((query, key, value), biases), *rest, **options)

  return attend


_BERT = (None, "sinusoid")  # And NEZHA.
_TWO_LOOPS = tuple(tuning for tuning in TUNINGS.values() if tuning.backward == 2)
_for_xlnet = functools.partial(
  Backend, positions=("projected",), window=False, needs_biases_added=False
)

# A plan takes the first that can serve. A run times all the kernels that can.
BACKENDS = (
  Backend("fused", ".pallas.tpu_attention:attend", _BERT, "tpu", window=False, most_keys=2048),
  Backend("fused", ".triton.attention:attend", _BERT, "gpu", _TWO_LOOPS, needs_biases_added=False),
  Backend(
    "pallas", ".pallas.gpu_attention:attend", _BERT, "gpu", (*TUNINGS.values(),), window=False
  ),
  Backend(
    "cudnn",
    ".cudnn:attend",
    (None,),
    "gpu",
    dropout=False,
    float32=False,
    deterministic=False,
    head_sizes=range(8, 129, 8),
  ),
  Backend("xla", ".attention:xla_attention", _BERT),
  Backend("reference", ".attention:reference_attention", (*_BERT, "learned")),
  _for_xlnet("fused", ".triton.two_stream:attend", device="gpu", tunings=_TWO_LOOPS),
  _for_xlnet("xla", ".two_stream:xla_two_stream"),
  _for_xlnet("reference", ".two_stream:reference_two_stream"),
)
NAMES = tuple(dict.fromkeys(backend.name for backend in BACKENDS))


def for_positions(positions: str | None) -> dict[str, Backend]:
  """By name, with the fastest kinds first."""
  found: dict[str, Backend] = {}
  for backend in BACKENDS:
    if positions in backend.positions and (backend.device != "tpu" or mesh.platform() == "tpu"):
      found.setdefault(backend.name, backend)
  return found
