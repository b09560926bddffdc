"""The check of shape annotations, which is on in every other test."""

import numpy as np
import pytest
from jaxtyping import Array, Float

from tests import shapes


@shapes.checked
def first_rows(x: Float[Array, "B D"], gain: Float[Array, "D"], rows=9) -> Float[Array, "B D"]:
  return x[:rows]


def test_a_call_that_passed_excuses_no_other():
  x, gain = np.ones((2, 3)), np.ones(3)
  assert first_rows(x, gain).shape == (2, 3)
  with pytest.raises(TypeError, match=r"gain is annotated .* but is float64\[2\]"):
    first_rows(x, gain=np.ones(2))
  with pytest.raises(TypeError, match="x is annotated .* but is int64"):
    first_rows(x.astype(np.int64), gain)
  with pytest.raises(TypeError, match="return is annotated"):
    first_rows(x, gain, rows=1)
