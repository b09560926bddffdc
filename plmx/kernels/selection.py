"""The start-up check that lets a fused kernel run only where it has proved itself."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plmx.errors import Error
from plmx.kernels import mesh
from plmx.kernels.attention import Attention
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import Sinusoids
from plmx.kernels.rowwise import RowKernels
from plmx.kernels.two_stream import Marks, Relative, TwoStreamAttention

# Relative error of whole arrays. Rounding to bfloat16 alone gives up to 6e-3 in each form.
_TOLERANCE = 2e-2


class Verdict(NamedTuple):
  correct: bool  # It compiles, and agrees with the portable form.
  fast: bool
  reason: str
  seconds: float = math.inf


def _compiled(function: Callable, *operands: Any) -> Callable[[], Any]:
  operands = jax.device_put(operands)
  compiled = jax.jit(function).lower(*operands).compile()
  return lambda: compiled(*operands)


def attention_trial(
  shape: tuple[int, int, int, int], dtype: Any, relative: Sinusoids | None, rate: float
) -> Callable[[Attention], Callable[[], Any]]:
  """For a form, a compiled forward and backward pass on random, padded [B, L, H, K] input."""
  rows, length, heads, _ = shape
  rng = np.random.default_rng(0)
  arrays = [jnp.asarray(rng.standard_normal(shape, np.float32).astype(dtype)) for _ in range(4)]
  segments = (np.arange(length) < rng.integers(length // 2, length, (rows, 1)) + 1).astype(np.int32)
  keys = rng.integers(2**32, size=(rows, length), dtype=np.uint32)

  def compile_form(form: Attention) -> Callable[[], Any]:
    def both_ways(arrays: list, segments: jax.Array, keys: jax.Array) -> tuple:
      dropout = AttentionDropout.from_keys(keys, keys, heads, rate) if rate else None
      out, pullback = jax.vjp(
        lambda q, k, v: form(q, k, v, segments, segments, relative, dropout), *arrays[:3]
      )
      return out, *pullback(arrays[3])

    return _compiled(both_ways, arrays, segments, keys)

  return compile_form


def two_stream_trial(
  shape: tuple[int, int, int, int], dtype: Any, rate: float
) -> Callable[[TwoStreamAttention], Callable[[], Any]]:
  """The same for XLNet's forms, with some memory and a few targets."""
  (rows, length, heads, width), rng = shape, np.random.default_rng(0)
  num_keys, targets = length + length // 2, rng.integers(length, size=(rows, length // 6))
  num_queries = length + targets.shape[1]
  query, d_out, key, value, table = (
    rng.standard_normal((rows, size, heads, width), np.float32).astype(dtype)
    for size in (num_queries, num_queries, num_keys, num_keys, num_keys + length)
  )
  vectors = rng.standard_normal((5, heads, width), np.float32)
  operands = query, key, value, Relative._make([table, *vectors[:3], vectors[3:]])
  marks = Marks._make(rng.integers(1, ends, (rows, num_keys)) for ends in (2, 3, length))
  keys = [rng.integers(2**32, size=(rows, n), dtype=np.uint32) for n in (num_queries, num_keys)]

  def compile_form(form: TwoStreamAttention) -> Callable[[], Any]:
    def both_ways(operands: tuple, targets: Any, marks: Marks, keys: list, d_out: Any) -> list:
      dropout = AttentionDropout.from_keys(keys[0], keys[1], heads, rate) if rate else None
      out, pullback = jax.vjp(
        lambda q, k, v, r: form(q, k, v, targets, marks, r, dropout), *operands
      )
      return [out, *jax.tree.leaves(pullback(d_out))]

    return _compiled(both_ways, operands, targets, marks, keys, d_out)

  return compile_form


def row_trial(
  shape: tuple[int, int, int], dtype: Any, rate: float, epsilon: float, tanh_form: bool = False
) -> Callable[[RowKernels], Callable[[], Any]]:
  """The same for the row kernels, one after the other, on [B, L, D] input."""
  rng = np.random.default_rng(0)
  x, update, d_out = (rng.standard_normal(shape, np.float32).astype(dtype) for _ in range(3))
  operands = x, update, *rng.standard_normal((3, shape[-1]), np.float32)
  keys = rng.integers(2**32, size=shape[:2], dtype=np.uint32)

  def compile_form(form: RowKernels) -> Callable[[], Any]:
    def both_ways(operands: tuple, keys: jax.Array, d_out: jax.Array) -> tuple:
      def both(x: jax.Array, update: jax.Array, *vectors: jax.Array) -> jax.Array:
        update = form.bias_and_gelu(update, vectors[0], tanh_form)
        return form.add_and_norm(x, update, *vectors, keys, rate, epsilon)

      out, pullback = jax.vjp(both, *operands)
      return out, *pullback(d_out)

    return _compiled(both_ways, operands, keys, d_out)

  return compile_form


def best_seconds(call: Callable[[], Any], repeats: int = 5) -> float:
  """The shortest time that `call` took."""
  times = []
  for _ in range(repeats):
    start = time.perf_counter()
    jax.block_until_ready(call())
    times.append(time.perf_counter() - start)
  return min(times)


def judge(trial: Callable[[Any], Callable[[], Any]], fused: Any, portable: Any) -> Verdict:
  """Whether `fused` compiles, agrees with `portable` in values and gradients, and is no slower."""
  try:
    run_fused = trial(fused)
    got = jax.device_get(run_fused())
  except Exception as error:  # Back ends fail in many ways, and each is a reason to fall back.
    detail = str(error).strip().partition("\n")[0][:200]
    return Verdict(False, False, f"it does not run here ({type(error).__name__}: {detail})")
  run_portable = trial(portable)
  for ours, theirs in zip(got, jax.device_get(run_portable()), strict=True):
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    difference = np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-6)
    if not difference <= _TOLERANCE:
      return Verdict(False, False, f"it differs from the XLA form by {difference:.1e}")
  fused_time, portable_time = best_seconds(run_fused), best_seconds(run_portable)
  times = f"{fused_time * 1e3:.2f} ms against {portable_time * 1e3:.2f} ms"
  return Verdict(
    True, fused_time <= portable_time, f"it agrees with the XLA form and takes {times}", fused_time
  )


def choose(
  key: str, form: str, judge_fused: Callable[[], Verdict], platforms: Sequence[str] = ("gpu",)
) -> tuple[str, str]:
  """What the setting `key` becomes on this device if it is `auto` or `fused`, and why."""
  if mesh.platform() not in platforms:
    needed = " or ".join(platforms).upper().replace(" OR ", " or ")
    slow = f"as set; without a {needed} it runs in an interpreter, which is slow"
    return ("fused", slow) if form == "fused" else ("xla", f"the fused kernel needs a {needed}")
  if mesh.platform() != jax.default_backend():
    return "fused", "if it passes its check on the device"
  verdict = judge_fused()
  if form == "fused" and not verdict.correct:
    raise Error(f"{key} is fused, but {verdict.reason}. Set {key}=auto.")
  if form == "fused" or verdict.fast:
    return "fused", verdict.reason
  return "xla", f"the fused kernel was tried, but {verdict.reason}"
