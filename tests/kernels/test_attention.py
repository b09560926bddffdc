import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plmx.kernels import mesh, positions
from plmx.kernels.attention import Biases, reference_attention, xla_attention
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import LearnedDistances, Sinusoids
from tests.kernels.devices import absent_gpus, four_devices, load, lowered_for


def operands(num_queries, num_keys, width, rate, rows=2, heads=2):
  """Two packed segments and padding in the first row; the other rows are full."""
  rng = np.random.default_rng(0)
  query, cotangent = rng.standard_normal((2, rows, num_queries, heads, width), np.float32)
  key, value = rng.standard_normal((2, rows, num_keys, heads, width), np.float32)
  longest = max(num_queries, num_keys)
  segments = np.ones((rows, longest), np.int32)
  segments[0, longest * 2 // 3 :] = 2
  segments[0, longest - longest // 7 :] = 0
  keys = rng.integers(2**32, size=(rows, longest), dtype=np.uint32)
  dropout = AttentionDropout.from_seeds(keys[:, -num_queries:], keys[:, -num_keys:], heads, rate)
  masks = segments[:, -num_queries:], segments[:, -num_keys:]
  return (query, key, value), cotangent, masks, dropout if rate else None


def both_ways(form, relative, arrays, cotangent, masks, dropout):
  with jax.default_matmul_precision("highest"):
    out, pullback = jax.vjp(lambda *x: form(*x, *masks, relative, dropout), *arrays)
    return out, *pullback(cotangent)


def assert_forms_agree(form, oracle, relative, inputs):
  assert_close(*(compiled_both_ways(each, relative, inputs) for each in (form, oracle)))


def compiled_both_ways(form, relative, inputs):
  return jax.jit(functools.partial(both_ways, form, relative))(*inputs)


def assert_close(got, want):
  for ours, theirs in zip(got, want, strict=True):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5)


def test_sinusoid_rows_are_the_released_ones():
  want = [
    [0, 1, 0, 1],
    [0.920026, 0.391857, -0.763903, -0.645331],
    [0.826829, -0.562454, -0.998827, 0.048419],
    [0.721038, -0.692896, 0.985941, -0.167095],
  ]
  got = positions.sinusoid(np.array([0, 64, 65, 128]), 64)[:, :4]
  np.testing.assert_allclose(got, want, atol=1e-6)


def double_loop(query, key, value, query_segments, key_segments, relative, dropout):
  """The formulas, one pair of positions at a time, for one unpadded row and head."""
  q, k, v = query[0, :, 0], key[0, :, 0], value[0, :, 0]
  width = q.shape[-1]

  def vector(distance, which):
    if isinstance(relative, LearnedDistances):
      return relative[which][min(max(distance, -2), 2) + 2]
    clip = relative.clip
    r = distance if clip is None else min(max(distance, -clip), clip) + clip
    waves = [(math.sin, math.cos)[n % 2](r / 10000 ** (n // 2 * 2 / width)) for n in range(width)]
    return np.array(waves, np.float32)

  rows = []
  for i in range(len(q)):
    scores = jnp.stack([q[i] @ (k[j] + vector(j - i, 0)) for j in range(len(k))])
    p = jax.nn.softmax(scores / math.sqrt(width))
    rows.append(sum(p[j] * (v[j] + vector(j - i, 1)) for j in range(len(k))))
  return jnp.stack(rows)[None, :, None]


LEARNED = LearnedDistances(*np.random.default_rng(1).standard_normal((2, 5, 8), np.float32))


@pytest.mark.parametrize("relative", [Sinusoids(2), Sinusoids(None), LEARNED])
def test_reference_equals_a_literal_double_loop(relative):
  arrays, cotangent, _, _ = operands(6, 6, 8, 0, rows=1, heads=1)
  ones = np.ones((1, 6), np.int32)
  assert_forms_agree(
    reference_attention, double_loop, relative, (arrays, cotangent, (ones, ones), None)
  )


FAST_FORMS = ["xla", "fused", "pallas", "tpu"]


@functools.cache
def from_the_reference(relative, *sizes):
  return compiled_both_ways(reference_attention, relative, operands(*sizes))


@pytest.mark.parametrize("form", FAST_FORMS)
@pytest.mark.parametrize(
  "relative, num_queries, num_keys, width, rate",
  [
    (Sinusoids(64), 300, 300, 64, 0.1),
    (Sinusoids(64), 128, 128, 64, 0.0),
    (Sinusoids(4), 150, 150, 16, 0.2),
    (Sinusoids(127), 333, 333, 16, 0.1),
    (Sinusoids(1000), 130, 130, 16, 0.0),
    (Sinusoids(64), 70, 215, 24, 0.1),
    (Sinusoids(4), 215, 70, 16, 0.1),
    (Sinusoids(None), 100, 141, 32, 0.1),
    (Sinusoids(64), 1, 1, 8, 0.0),
    (None, 97, 141, 32, 0.1),
  ],
)
def test_fast_forms_match_the_reference(form, relative, num_queries, num_keys, width, rate):
  sizes = num_queries, num_keys, width, rate
  got = compiled_both_ways(load(form), relative, operands(*sizes))
  assert_close(got, from_the_reference(relative, *sizes))


def test_a_window_shows_the_keys_that_are_near_on_either_side():
  query, value = np.zeros((1, 7, 1, 7), np.float32), np.eye(7, dtype=np.float32)[None, :, None]
  ones = np.ones((1, 7), np.int32)
  seen = reference_attention(query, query, value, ones, ones, window=2)[0, :, 0] > 0
  assert seen.tolist() == [[abs(i - j) <= 2 for j in range(7)] for i in range(7)]


@pytest.mark.parametrize(
  "form, relative, num_queries, num_keys, window, rate",
  [
    ("fused", None, 200, 200, 64, 0.1),
    ("fused", None, 70, 70, 0, 0.0),
    ("fused", Sinusoids(4), 70, 141, 20, 0.1),
    ("fused", Sinusoids(64), 141, 70, 20, 0.1),
    ("tpu", None, 700, 700, 64, 0.1),
    ("tpu", Sinusoids(4), 500, 541, 20, 0.1),
    ("tpu", Sinusoids(64), 541, 400, 130, 0.0),
    ("xla", Sinusoids(4), 70, 141, 20, 0.1),
    ("cudnn", None, 33, 47, 5, 0.0),
    ("cudnn", None, 33, 33, None, 0.0),
  ],
)
def test_windows_match_the_reference(form, relative, num_queries, num_keys, window, rate):
  by_name = (functools.partial(f, window=window) for f in (load(form), reference_attention))
  assert_forms_agree(*by_name, relative, operands(num_queries, num_keys, 16, rate))


@pytest.mark.parametrize("sharded", [False, True])
def test_the_fused_form_sums_the_gradients_of_the_biases(sharded):
  arrays, cotangent, masks, dropout = jax.device_get(operands(70, 70, 24, 0.1))
  biases = Biases(*np.random.default_rng(1).standard_normal((3, 2, 24), np.float32))

  def gradients(form):
    def total(biases):
      return (form(*arrays, *masks, Sinusoids(4), dropout, biases=biases) * cotangent).sum()

    return jax.jit(jax.grad(total))(biases)

  want = gradients(load("reference"))
  with jax.set_mesh(four_devices()) if sharded else contextlib.nullcontext():
    np.testing.assert_allclose(gradients(load("fused")), want, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("form", ["reference", *FAST_FORMS])
def test_a_row_of_padding_gives_zeros_both_ways(form):
  arrays, cotangent, masks, _ = operands(9, 9, 16, 0)
  inputs = arrays, cotangent, [0 * m for m in masks], None
  results = compiled_both_ways(load(form), Sinusoids(4), inputs)
  assert not any(np.asarray(result).any() for result in results)


@pytest.mark.parametrize(
  "form, tuning, relative",
  [
    ("fused", "32-2-3-2", Sinusoids(40)),
    ("fused", "128-8-2-2", Sinusoids(64)),
    ("pallas", "32-2-3-1", Sinusoids(40)),
    ("pallas", "128-8-2-2", None),
  ],
)
def test_other_tunings_match_the_reference(form, tuning, relative):
  inputs = operands(260, 270, 16, 0.1, heads=1)
  assert_forms_agree(load(form, tuning=tuning), reference_attention, relative, inputs)


def test_the_tpu_kernel_with_wide_heads_and_large_tiles():
  assert_forms_agree(
    load("tpu"), reference_attention, Sinusoids(64), operands(512, 512, 128, 0.1, 1)
  )


@pytest.mark.parametrize("chip, cores", [("TPU v4", 2), ("TPU v5 lite", 1)])
@pytest.mark.parametrize("relative, window", [(Sinusoids(64), None), (None, None), (None, 64)])
def test_the_tpu_kernel_lowers_to_mosaic(chip, cores, relative, window):
  device = jax.sharding.AbstractDevice(chip, cores, "tpu")
  form = functools.partial(load("tpu"), window=window)
  arrays, cotangent, masks, dropout = operands(512, 512, 64, 0.1)
  arrays, cotangent = jax.tree.map(jnp.bfloat16, (arrays, cotangent))
  one_chip = jax.sharding.AbstractMesh((1, 1, 1), mesh.AXES, abstract_device=device)
  with jax.sharding.use_abstract_mesh(one_chip):
    step = jax.jit(functools.partial(both_ways, form, relative))
    lowered = step.trace(arrays, cotangent, masks, dropout).lower(lowering_platforms=("tpu",))
  assert lowered.as_text().count("@tpu_custom_call") == 2


@pytest.mark.parametrize("form, relative", [("fused", None), ("pallas", Sinusoids(4))])
def test_tiles_of_other_segments_and_of_padding_are_never_read(form, relative):
  (query, key, value), _, _, _ = operands(256, 256, 16, 0, rows=1)
  segments = np.repeat([[1, 2, 2, 0]], 64, axis=1)
  want = reference_attention(query, key, value, segments, segments, relative)
  value[:, :64] = value[:, 192:] = np.nan  # A weight of 0 would not hide these.
  got = load(form)(query, key, value, segments, segments, relative)
  np.testing.assert_allclose(got[:, 64:192], want[:, 64:192], atol=2e-5)


def test_nezhas_sweeps_and_a_window_skip_tiles_too():
  (query, key, value), _, _, _ = operands(256, 256, 16, 0, rows=1, heads=1)
  poisoned, ones = value.copy(), np.ones((1, 256), np.int32)
  poisoned[:, 192:] = np.nan
  for segments, window in ((np.repeat([[1, 1, 1, 2]], 64, axis=1), None), (ones, 64)):
    rest = segments, segments, Sinusoids(4)
    want = reference_attention(query, key, value, *rest, window=window)
    got = load("fused")(query, key, poisoned, *rest, window=window)
    np.testing.assert_allclose(got[:, :128], want[:, :128], atol=2e-5)


def test_the_tpu_kernel_reads_no_keys_far_beyond_a_window():
  (query, key, value), _, _, _ = operands(640, 640, 16, 0, rows=1, heads=1)
  ones = np.ones((1, 640), np.int32)
  want = reference_attention(query, key, value, ones, ones, window=64)
  value[:, 384:] = np.nan
  got = load("tpu")(query, key, value, ones, ones, window=64)
  np.testing.assert_allclose(got[:, :256], want[:, :256], atol=2e-5)


def test_xla_form_has_no_gather_and_no_pairwise_vectors():
  inputs = operands(37, 37, 8, 0.1)
  reference, portable = (
    jax.jit(functools.partial(both_ways, form, Sinusoids(4))).lower(*inputs).as_text()
    for form in (reference_attention, xla_attention)
  )
  for mark in ("gather", "37x37x8x"):
    assert mark in reference
    assert mark not in portable


@pytest.mark.parametrize("form", ["fused", "pallas"])
def test_a_kernel_per_shard_equals_the_unsharded_reference(form):
  inputs = operands(70, 70, 16, 0.3, rows=4, heads=4)
  want = compiled_both_ways(reference_attention, Sinusoids(4), inputs)
  with jax.set_mesh(four_devices()):
    got = compiled_both_ways(load(form), Sinusoids(4), jax.device_get(inputs))
  assert got[0].sharding.shard_shape(got[0].shape) == (2, 70, 2, 16)
  assert_close(got, want)


@pytest.mark.parametrize(
  "form, relative, length", [("fused", None, 200), ("pallas", Sinusoids(64), 256)]
)
def test_a_kernel_lowers_for_one_shards_rows_and_heads(form, relative, length):
  arrays, cotangent, masks, dropout = operands(200, 200, 64, 0.1, rows=8, heads=4)
  narrow = jax.tree.map(jnp.bfloat16, (arrays, cotangent))

  def gradients(arrays, cotangent, masks, dropout):
    return jax.vjp(lambda *x: load(form)(*x, *masks, relative, dropout), *arrays)[1](cotangent)

  text = lowered_for(absent_gpus("h100", (2, 2, 2)), gradients, *narrow, masks, dropout).as_text()
  calls = [line for line in text.splitlines() if "custom_call" in line and "triton" in line]
  assert len(calls) == 3
  assert all(f"tensor<2x{length}x2x64xbf16>" in call for call in calls)
