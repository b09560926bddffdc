import functools

import jax
import numpy as np
import optax
import pytest

from plmx.kernels.rowwise import RowKernels, word_losses
from plmx.models import backends
from tests import support
from tests.kernels.devices import four_devices


@pytest.fixture
def fused():
  support.need("triton")
  return backends.fused_row_kernels()


def operands(rows, length, width, dtype=np.float32):
  rng = np.random.default_rng(0)
  x, update, d_out = rng.standard_normal((3, rows, length, width)).astype(dtype)
  vectors = rng.standard_normal((3, width), np.float32)
  return (x, update, *vectors), rng.integers(2**32, size=(rows, length), dtype=np.uint32), d_out


def both_ways(form, rate, arrays, keys, d_out):
  out, pullback = jax.vjp(lambda *x: form.add_and_norm(*x, keys, rate, 1e-12), *arrays)
  return out, *pullback(d_out)


def assert_same(got, want):
  for ours, theirs in zip(got, want, strict=True):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("width, rate", [(64, 0.3), (48, 0.3), (48, 0.0), (48, None)])
def test_fused_form_equals_the_reference_on_rows_that_fill_no_block(fused, width, rate):
  arrays, keys, d_out = operands(3, 15, width)
  inputs = (0.3, arrays, None, d_out) if rate is None else (rate, arrays, keys, d_out)
  assert_same(both_ways(fused, *inputs), both_ways(RowKernels(), *inputs))


def test_fused_form_per_shard_equals_the_unsharded_reference(fused):
  inputs = operands(4, 9, 16)
  with jax.set_mesh(four_devices()):
    got = jax.jit(functools.partial(both_ways, fused, 0.3))(*inputs)
  assert_same(got, both_ways(RowKernels(), 0.3, *inputs))


def test_the_norm_without_an_update_equals_the_reference(fused):
  (x, _, _, *vectors), _, d_out = operands(3, 15, 100)

  def through(form):
    out, pullback = jax.vjp(lambda *arrays: form.layer_norm(*arrays, 1e-12, "float32"), x, *vectors)
    return out, *pullback(d_out)

  assert_same(through(fused), through(RowKernels()))
  assert fused.layer_norm(x, *vectors, 1e-12, "float16").dtype == np.float16


def test_the_norm_beside_its_input_adds_both_gradients(fused):
  (x, d_residual, _, *vectors), _, d_out = operands(4, 15, 100)

  def through(form):
    outs, pullback = jax.vjp(lambda *arrays: form.pre_norm(*arrays, 1e-12), x, *vectors)
    return *outs, *pullback((d_out, d_residual))

  with jax.set_mesh(four_devices()):
    got = jax.jit(lambda: through(fused))()
  assert_same(got, through(RowKernels()))


def test_the_gate_equals_the_plain_product(fused):
  (x, gate, bias, gate_bias, _), _, d_out = operands(4, 19, 600)

  def through(form):
    out, pullback = jax.vjp(form, x, bias, (gate, gate_bias))
    return out, *jax.tree.leaves(pullback(d_out))

  want = through(lambda x, bias, gate: jax.nn.gelu(x + bias, False) * (gate[0] + gate[1]))
  for form in (fused, RowKernels()):

    def gated(x, bias, gate, form=form):
      return form.bias_and_gelu(x, bias, False, gate)

    with jax.set_mesh(four_devices()):
      assert_same(jax.jit(functools.partial(through, gated))(), want)


@pytest.mark.parametrize("tanh_form", [False, True])
def test_fused_gelu_equals_jaxs(fused, tanh_form):
  (x, _, bias, *_), _, d_out = operands(4, 19, 600)

  def through(form, *inputs):
    out, pullback = jax.vjp(lambda *arrays: form(*arrays, tanh_form), *inputs)
    return out, *pullback(d_out.astype(out.dtype))

  with jax.set_mesh(four_devices()):
    got = jax.jit(functools.partial(through, fused.bias_and_gelu))(3 * x, bias)
  with jax.enable_x64(True):  # In float32, JAX's own gradient of the bias can be 4e-5 off.
    exact = (array.astype(np.float64) for array in (3 * x, bias))
    want = jax.device_get(through(lambda x, b, tanh: jax.nn.gelu(x + b, tanh), *exact))
  assert_same(got, want)


def test_the_vocabulary_loss_equals_optaxs_and_keeps_no_float32_logits():
  (products, _, bias, *_), keys, _ = operands(3, 5, 50)
  targets, weights = (keys % 50).astype(np.int32), keys / 2**32
  targets[0] = (30 * products + bias)[0].argmax(-1)

  def plain(products, bias, targets):
    logits = products + bias
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses, logits.argmax(-1) == targets

  def through(form, products):
    losses, pullback, best = jax.vjp(lambda *x: form(*x, targets), products, bias, has_aux=True)
    return (losses, best, *pullback(weights.astype(np.float32))), jax.tree.leaves(pullback)

  assert_same(through(word_losses, 30 * products)[0], through(plain, 30 * products)[0])
  assert not word_losses(0 * products, 0 * bias, 0 * targets)[1].any()
  kept = through(word_losses, products.astype(jax.numpy.bfloat16))[1]
  assert [x.dtype.itemsize for x in kept if x.shape == products.shape] == [2]
