import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from plmx.errors import Error
from plmx.kernels import mesh, selection
from plmx.kernels.gelu_fused import fused_bias_and_gelu
from plmx.kernels.rowwise import RowKernels, add_and_norm
from plmx.kernels.rowwise_fused import fused_add_and_norm
from plmx.kernels.vocabulary import word_losses
from tests import support
from tests.kernels.devices import cuda_kernels, eight_h100s, four_devices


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
  fused = RowKernels(fused_add_and_norm, fused_bias_and_gelu)
  assert selection.judge(trial, fused, RowKernels()).correct
  assert not selection.judge(trial, RowKernels(wrong), RowKernels()).correct


@pytest.mark.parametrize("tanh_form", [False, True])
def test_fused_gelu_equals_jaxs_and_lowers_for_cuda(tanh_form):
  (x, _, bias, *_), _, d_out = operands(4, 19, 96)

  def through(form, *inputs):
    out, pullback = jax.vjp(lambda *arrays: form(*arrays, tanh_form), *inputs)
    return out, *pullback(d_out.astype(out.dtype))

  with jax.set_mesh(four_devices()):
    got = jax.jit(functools.partial(through, fused_bias_and_gelu))(3 * x, bias)
  with jax.enable_x64(True):  # In float32, JAX's own gradient of the bias can be 4e-5 off.
    exact = (array.astype(np.float64) for array in (3 * x, bias))
    want = jax.device_get(through(lambda x, b, tanh: jax.nn.gelu(x + b, tanh), *exact))
  assert_same(got, want)
  lowered = cuda_kernels(functools.partial(through, fused_bias_and_gelu), x, bias)
  assert len(lowered) == 2


def test_the_vocabulary_loss_equals_optaxs_and_keeps_no_float32_logits():
  (products, _, bias, *_), keys, _ = operands(3, 5, 50)
  targets, weights = (keys % 50).astype(np.int32), keys / 2**32

  def plain(products, bias, targets):
    logits = products + bias
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets), logits.argmax(-1)

  def through(form, products):
    losses, pullback, best = jax.vjp(lambda *x: form(*x, targets), products, bias, has_aux=True)
    return (losses, best, *pullback(weights.astype(np.float32))), jax.tree.leaves(pullback)

  assert_same(through(word_losses, 30 * products)[0], through(plain, 30 * products)[0])
  kept = through(word_losses, products.astype(jax.numpy.bfloat16))[1]
  assert [x.dtype.itemsize for x in kept if x.shape == products.shape] == [2]


def test_on_a_gpu_auto_falls_back_but_a_wrong_kernel_that_was_asked_for_is_an_error(monkeypatch):
  def choose(form, correct, fast):
    return selection.choose("model.key", form, lambda: selection.Verdict(correct, fast, "why"))[0]

  monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
  assert choose("auto", True, True) == choose("fused", True, False) == "fused"
  assert choose("auto", True, False) == choose("auto", False, False) == "xla"
  with pytest.raises(Error, match=r"Set model\.key=auto"):
    choose("fused", False, False)


WITHOUT_TRITON = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
from plmx.kernels import attention_fused, rowwise, selection, two_stream_fused
from plmx.models import row_forms
trial = selection.row_trial((1, 4, 128), "float32", 0.0, 1e-6)
print(selection.judge(trial, row_forms._fused(), rowwise.RowKernels()))
"""


def test_a_jax_without_triton_imports_the_kernels_and_falls_back_with_the_way_out():
  done = support.python("-c", WITHOUT_TRITON)
  assert "correct=False" in done.stdout and "jax[cuda12]<0.12" in done.stdout, done.stderr
