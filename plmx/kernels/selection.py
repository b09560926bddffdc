"""The start-up check, which takes the fastest kernel that proves itself right on the device."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike

from plmx.errors import Error
from plmx.kernels import mesh
from plmx.kernels.attention import Biases
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import Sinusoids
from plmx.kernels.rowwise import RowKernels
from plmx.kernels.tiling import DEFAULT, Tuning
from plmx.kernels.xlnet import MaskInputs, Relative

# Relative error of whole arrays. Rounding to bfloat16 alone gives up to 6e-3 on each side.
_TOLERANCE = 2e-2


Trial = Callable[[Any], Callable[[], Any]]  # For a back end, a compiled forward and backward pass.


class Candidate(NamedTuple):
  name: str
  load: Callable[[], Any]
  unsupported_reason: str | None = None  # Why it is not even tried.
  tuning: Tuning = DEFAULT


class BackendCheck(NamedTuple):
  correct: bool  # It compiles, and agrees with the portable one.
  fast: bool
  reason: str
  seconds: float = math.inf
  difference: float = math.inf


def _trial(apply: Callable, operands: tuple, constants: tuple, d_out: np.ndarray) -> Trial:
  """Of `apply(backend, *operands, *constants)`, and its gradient with respect to the operands."""

  def compile_backend(backend: Any) -> Callable[[], Any]:
    def both_ways(operands: tuple, constants: tuple, d_out: Array) -> list[Array]:
      out, pullback = jax.vjp(lambda *x: apply(backend, *x, *constants), *operands)
      return [out, *jax.tree.leaves(pullback(d_out))]

    arguments = jax.device_put((operands, constants, d_out))
    return functools.partial(jax.jit(both_ways).lower(*arguments).compile(), *arguments)

  return compile_backend


def _dropout(
  rng: np.random.Generator, rate: float, rows: int, heads: int, num_queries: int, num_keys: int
) -> AttentionDropout | None:
  bits = jnp.asarray(
    rng.integers(2**32, size=(rows, heads, num_queries + num_keys), dtype=np.uint32)
  )
  return AttentionDropout(bits[..., :num_queries], bits[..., num_queries:], rate) if rate else None


def attention_trial(
  shape: tuple[int, int, int, int],
  dtype: DTypeLike,
  relative: Sinusoids | None,
  rate: float,
  window: int | None = None,
) -> Trial:
  """On random, padded [B, L, H, K] input. With a `window`, both kinds of layer are tried."""
  rows, length, heads, _ = shape
  rng = np.random.default_rng(0)
  *vectors, d_out = rng.standard_normal((4, *shape), np.float32).astype(dtype)
  segments = (np.arange(length) < rng.integers(length // 2, length, (rows, 1)) + 1).astype(np.int32)
  # The biases are one array, since the keys' own gradient is nothing but rounding.
  biases = rng.standard_normal((3, *shape[2:]), np.float32) / 2
  dropout = _dropout(rng, rate, rows, heads, length, length)

  def apply(backend: Callable, biases: Array, *arguments: Any) -> Array:
    mixed = backend(*arguments, biases=Biases(*biases))
    if window is None:
      return mixed
    return mixed + backend(*arguments, biases=Biases(*biases), window=window)

  return _trial(apply, (biases, *vectors), (segments, segments, relative, dropout), d_out)


def xlnet_trial(
  shape: tuple[int, int, int, int], dtype: DTypeLike, relative: None, rate: float
) -> Trial:
  """The same for XLNet's back ends, with some memory and a few targets."""
  rows, length, heads, width = shape
  rng = np.random.default_rng(0)
  targets = rng.integers(length, size=(rows, length // 6))
  num_queries, num_keys = length + targets.shape[1], length + length // 2
  query, d_out, key, value, table = (
    rng.standard_normal((rows, size, heads, width), np.float32).astype(dtype)
    for size in (num_queries, num_queries, num_keys, num_keys, num_keys + length)
  )
  vectors = rng.standard_normal((5, heads, width), np.float32)
  terms = Relative._make([table, *vectors[:3], vectors[3:]])
  mask = MaskInputs._make(rng.integers(1, ends, (rows, num_keys)) for ends in (2, 3, length))
  dropout = _dropout(rng, rate, rows, heads, num_queries, num_keys)

  def apply(backend: Callable, vectors: tuple, terms: Relative, who: tuple, dropout: Any) -> Array:
    return backend(*vectors, *who, terms, dropout)

  return _trial(apply, ((query, key, value), terms), ((targets, mask), dropout), d_out)


def row_trial(
  shape: tuple[int, int, int],
  dtype: DTypeLike,
  rate: float,
  epsilon: float,
  tanh_form: bool = False,
  pre_norm: bool = False,
  gated: bool = False,
) -> Trial:
  """The same for the row kernels, one after the other, on [B, L, D] input."""
  rng = np.random.default_rng(0)
  x, update, d_out = rng.standard_normal((3, *shape), np.float32).astype(dtype)
  vectors = tuple(rng.standard_normal((3, shape[-1]), np.float32))  # A bias, a scale and an offset.
  seeds = rng.integers(2**32, size=shape[:2], dtype=np.uint32)

  def apply(backend: RowKernels, x: Array, update: Array, vectors: tuple, seeds: Array) -> Array:
    x = backend.layer_norm(x, *vectors[1:], epsilon, dtype)
    update = backend.bias_and_gelu(
      update, vectors[0], tanh_form, (x, vectors[1]) if gated else None
    )
    if pre_norm:
      normed, residual = backend.pre_norm(update, *vectors[1:], epsilon)
      return x * normed + residual
    return backend.add_and_norm(x, update, *vectors, seeds, rate, epsilon)

  return _trial(apply, (x, update, vectors), (seeds,), d_out)


def best_seconds(call: Callable[[], Any], repeats: int = 5) -> float:
  """The shortest time that `call` took."""
  times = []
  for _ in range(repeats):
    start = time.perf_counter()
    jax.block_until_ready(call())
    times.append(time.perf_counter() - start)
  return min(times)


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
  ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
  return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-6))


def check_backend(trial: Trial, load: Callable[[], Any], portable: Any) -> BackendCheck:
  """Whether a kernel compiles, agrees with `portable` in values and gradients, and is no slower."""
  try:
    run_kernel = trial(load())
    got = jax.device_get(run_kernel())
  except Exception as error:  # Back ends fail in many ways, and each is a reason to fall back.
    detail = str(error).strip().partition("\n")[0][:200]
    return BackendCheck(False, False, f"it does not run here ({type(error).__name__}: {detail})")
  run_portable = trial(portable)
  pairs = zip(got, jax.device_get(run_portable()), strict=True)
  difference = float(np.max([_difference(*pair) for pair in pairs]))
  if not difference <= _TOLERANCE:
    reason = f"it differs from XLA by {difference:.1e}"
    return BackendCheck(False, False, reason, difference=difference)
  seconds, portable_seconds = best_seconds(run_kernel), best_seconds(run_portable)
  times = f"{seconds * 1e3:.2f} ms against {portable_seconds * 1e3:.2f} ms"
  reason = f"it agrees with XLA and takes {times}"
  return BackendCheck(True, seconds <= portable_seconds, reason, seconds, difference)


def choose(
  key: str,
  asked: str,
  candidates: Sequence[Candidate],
  portable: Any,
  make_trial: Callable[[], Trial],
) -> tuple[Candidate | None, str]:
  """The fastest candidate that is right, and why. `asked` is the value of the setting `key`.

  If it is `auto`, None stands for the portable one. A kernel that was asked for need not be fast.
  """
  able = [candidate for candidate in candidates if not candidate.unsupported_reason]
  if able and mesh.platform() == "cpu":
    return able[0], "as set; on a CPU it runs in an interpreter, which is slow"
  if able and mesh.platform() != jax.default_backend():
    return able[0], "if it passes its check on the device"
  checks = {
    each: BackendCheck(False, False, each.unsupported_reason)
    for each in candidates
    if each.unsupported_reason
  }
  if able:
    trial = functools.cache(make_trial())
    checks = {each: check_backend(trial, each.load, portable) for each in able} | checks
  best = min(checks, key=lambda candidate: checks[candidate].seconds)
  check = checks[best]
  if asked != "auto" and not check.correct:
    raise Error(f"{key} is {asked}, but {check.reason}. Set {key}=auto.")
  if asked == "auto" and not check.fast:
    return None, f"not {best.name}, since {check.reason}"
  failed = {each.name: checks[each].reason for each in able if not checks[each].correct}
  others = [f"; not {name}, since {why}" for name, why in failed.items() if name != best.name]
  return best, check.reason + "".join(others)
