import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from plmx.errors import Error
from plmx.kernels import mesh, selection
from plmx.kernels.rowwise import add_and_norm
from plmx.kernels.rowwise_fused import fused_add_and_norm
from tests.kernels.devices import eight_h100s, four_devices


def operands(rows, length, width, dtype=np.float32):
  rng = np.random.default_rng(0)
  x, update, d_out = rng.standard_normal((3, rows, length, width)).astype(dtype)
  vectors = rng.standard_normal((3, width), np.float32)
  return (x, update, *vectors), rng.integers(2**32, size=(rows, length), dtype=np.uint32), d_out


def both_ways(form, rate, arrays, keys, d_out):
  out, pullback = jax.vjp(lambda *x: form(*x, keys, rate, 1e-12), *arrays)
  return out, *pullback(d_out)


def assert_same(got, want):
  for ours, theirs in zip(got, want, strict=True):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("width, rate", [(64, 0.3), (48, 0.3), (48, 0.0), (48, None)])
def test_fused_form_equals_the_reference_on_rows_that_fill_no_block(width, rate):
  arrays, keys, d_out = operands(3, 15, width)
  inputs = (0.3, arrays, None, d_out) if rate is None else (rate, arrays, keys, d_out)
  assert_same(both_ways(fused_add_and_norm, *inputs), both_ways(add_and_norm, *inputs))


def test_fused_form_per_shard_equals_the_unsharded_reference():
  inputs = operands(4, 9, 16)
  with jax.set_mesh(four_devices()):
    got = jax.jit(functools.partial(both_ways, fused_add_and_norm, 0.3))(*inputs)
  assert_same(got, both_ways(add_and_norm, 0.3, *inputs))


@pytest.mark.parametrize("width", [768, 1024])
def test_fused_form_lowers_for_cuda_on_a_sharded_mesh(width):
  def shape(x):
    spec = PartitionSpec(mesh.ROWS) if x.ndim > 1 else PartitionSpec()
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(eight_h100s(), spec))

  form = functools.partial(fused_add_and_norm, interpret=False)
  inputs = jax.tree.map(shape, operands(8, 50, width, jax.numpy.bfloat16))
  with jax.sharding.use_abstract_mesh(eight_h100s()):
    traced = jax.jit(functools.partial(both_ways, form, 0.1)).trace(*inputs)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
  calls = [line for line in text.splitlines() if "custom_call" in line and "triton" in line]
  assert len(calls) == 2
  assert all(f"tensor<128x{width}xbf16>" in call for call in calls)  # One shard's 100 rows, padded.


def test_start_up_check_tells_a_right_kernel_from_one_with_another_mask():
  def wrong(x, update, bias, scale, offset, keys, *rest):
    return add_and_norm(x, update, bias, scale, offset, keys + 1, *rest)

  trial = selection.row_trial((2, 8, 32), np.float32, 0.1, 1e-12)
  assert selection.judge(trial, fused_add_and_norm, add_and_norm).correct
  assert not selection.judge(trial, wrong, add_and_norm).correct


def test_on_a_gpu_auto_falls_back_but_a_wrong_kernel_that_was_asked_for_is_an_error(monkeypatch):
  def choose(form, correct, fast):
    return selection.choose("model.key", form, lambda: selection.Verdict(correct, fast, "why"))[0]

  monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
  assert choose("auto", True, True) == choose("fused", True, False) == "fused"
  assert choose("auto", True, False) == choose("auto", False, False) == "xla"
  with pytest.raises(Error, match=r"Set model\.key=auto"):
    choose("fused", False, False)
