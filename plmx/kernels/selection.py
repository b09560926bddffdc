"""The start-up check that lets a fused kernel run only where it has proved itself."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plmx.kernels.attention import Attention
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import Sinusoids

# Relative error of whole arrays. Rounding to bfloat16 alone gives up to 6e-3 in each form.
_TOLERANCE = 2e-2


class Verdict(NamedTuple):
  correct: bool  # It compiles, and agrees with the portable form.
  fast: bool
  reason: str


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

    operands = jax.device_put((arrays, segments, keys))
    compiled = jax.jit(both_ways).lower(*operands).compile()
    return lambda: compiled(*operands)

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
    True, fused_time <= portable_time, f"it agrees with the XLA form and takes {times}"
  )
