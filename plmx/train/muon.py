"""Muon's step (Jordan et al., 2024): a matrix's momentum, with singular values near 1."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plmx.kernels import mesh

_ITERATIONS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315  # The authors' quintic, which is steep at 0.
_MOST_AT_ONCE = 1 << 27  # Numbers. A stack is copied several times.


def _newton_schulz(x: Float[Array, "N R C"]) -> Float[Array, "N R C"]:
  """Of matrices that are at least as wide as they are high."""

  def iterate(_: int, x: Array) -> Array:
    gram = x @ x.mT
    return mesh.shard_over_all(_A * x + (_B * gram + _C * (gram @ gram)) @ x)

  # Each device takes some whole matrices, so that none repeats another's work.
  x = mesh.shard_over_all(x)
  norms = jnp.linalg.norm(x, axis=(1, 2), keepdims=True)
  return jax.lax.fori_loop(0, _ITERATIONS, iterate, x / (norms + 1e-8))


def orthogonalised(matrices: Sequence[Float[Array, "..."]]) -> list[Float[Array, "..."]]:
  """Each with a root mean square near 1. All of one shape go together, as one batch of products."""
  wide = [x.mT if x.shape[-2] > x.shape[-1] else x for x in matrices]
  by_shape = collections.defaultdict(list)
  for number, x in enumerate(wide):
    by_shape[x.shape].append(number)
  found: dict[int, Array] = {}
  for shape, numbers in by_shape.items():
    count = max(_MOST_AT_ONCE // wide[numbers[0]].size, 1) * mesh.num_devices()
    for start in range(0, len(numbers), count):
      some = numbers[start : start + count]
      stack = jnp.stack([wide[number] for number in some])
      done = _newton_schulz(stack.reshape(-1, *shape[-2:])).reshape(stack.shape)
      found |= dict(zip(some, done * shape[-1] ** 0.5, strict=True))
  return [found[n] if found[n].shape == x.shape else found[n].mT for n, x in enumerate(matrices)]
