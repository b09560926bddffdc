"""`task.class_weights`, which makes the mistakes on some classes cost more."""

import re
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from plmx.errors import Error, suggestion

_ENTRY = re.compile(r"(.+?)=\s*(\d*\.?\d+)\s*(?:,|$)")  # A label may hold a comma.


def _listed(setting: str, labels: Sequence[str], groups: Sequence[str]) -> Float[np.ndarray, "C"]:
  """A label's own weight goes before its group's."""
  given = {name.strip(): float(weight) for name, weight in _ENTRY.findall(setting)}
  if _ENTRY.sub("", setting) or not all(given.values()):
    raise Error(
      f"task.class_weights is {setting!r}. Give balanced, or weights above 0, such as "
      f"{labels[-1]}=5."
    )
  for name in given.keys() - {*labels, *groups}:
    raise Error(f"task.class_weights names {name!r}, which is no label. {suggestion(name, labels)}")
  pairs = zip(labels, groups or labels, strict=True)
  return np.array([given.get(label, given.get(group, 1.0)) for label, group in pairs])


def of_classes(
  setting: str, labels: Sequence[str], targets: Int[np.ndarray, "N"], groups: Sequence[str] = ()
) -> Float[np.ndarray, "C"]:
  """Scaled to a mean of 1 over the training `targets`, so that the loss keeps its size."""
  counts = np.bincount(targets, minlength=len(labels))
  weights = 1 / counts.clip(1) if setting == "balanced" else _listed(setting, labels, groups)
  return (weights / np.average(weights, weights=counts)).astype(np.float32)


def of_positives(
  setting: str, labels: Sequence[str], targets: Bool[np.ndarray, "N C"]
) -> Float[np.ndarray, "C"]:
  """For each label, what an example that has it counts for, where one that lacks it counts 1."""
  if setting != "balanced":
    return _listed(setting, labels, ()).astype(np.float32)
  return ((~targets).sum(0).clip(1) / targets.sum(0).clip(1)).astype(np.float32)


def cross_entropy(
  logits: Float[Array, "*B C"], targets: Int[Array, "*B"], weights: Float[np.ndarray, "C"] | None
) -> Float[Array, "*B"]:
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
  return losses if weights is None else losses * jnp.asarray(weights)[targets]
