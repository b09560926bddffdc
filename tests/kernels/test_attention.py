import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from plmx.kernels import mesh, positions, selection
from plmx.kernels.attention import reference_attention, xla_attention
from plmx.kernels.attention_fused import fused_attention
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import LearnedDistances, Sinusoids
from plmx.kernels.tuning import TUNINGS
from tests.kernels.devices import cuda_kernels, eight_h100s, four_devices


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
  dropout = AttentionDropout.from_keys(keys[:, -num_queries:], keys[:, -num_keys:], heads, rate)
  masks = segments[:, -num_queries:], segments[:, -num_keys:]
  return (query, key, value), cotangent, masks, dropout if rate else None


def both_ways(form, relative, arrays, cotangent, masks, dropout):
  with jax.default_matmul_precision("highest"):
    out, pullback = jax.vjp(lambda *x: form(*x, *masks, relative, dropout), *arrays)
    return out, *pullback(cotangent)


def assert_forms_agree(form, oracle, relative, inputs):
  got, want = (jax.jit(functools.partial(both_ways, f, relative))(*inputs) for f in (form, oracle))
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


tpu_attention = functools.partial(fused_attention, platform="tpu")
FAST_FORMS = {"xla": xla_attention, "gpu": fused_attention, "tpu": tpu_attention}


@pytest.mark.parametrize("form", FAST_FORMS.values(), ids=FAST_FORMS)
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
  inputs = operands(num_queries, num_keys, width, rate)
  assert_forms_agree(form, reference_attention, relative, inputs)


@pytest.mark.parametrize("form", [reference_attention, *FAST_FORMS.values()])
def test_a_row_of_padding_gives_zeros_both_ways(form):
  arrays, cotangent, masks, _ = operands(9, 9, 16, 0)
  results = both_ways(form, Sinusoids(4), arrays, cotangent, [0 * m for m in masks], None)
  assert not any(np.asarray(result).any() for result in results)


@pytest.mark.parametrize(
  "name, relative", [("32-2-3-1", Sinusoids(40)), ("128-8-2-2", Sinusoids(64)), ("64-4-2-1", None)]
)
def test_other_tunings_match_the_reference_and_lower_for_cuda(name, relative):
  form, inputs = (
    functools.partial(fused_attention, tuning=TUNINGS[name]),
    operands(260, 270, 16, 0.1),
  )
  assert_forms_agree(form, reference_attention, relative, inputs)
  assert len(cuda_kernels(functools.partial(both_ways, form, relative), *inputs)) == 3


def test_the_tpu_kernel_with_wide_heads_and_large_tiles():
  assert_forms_agree(
    tpu_attention, reference_attention, Sinusoids(64), operands(512, 512, 128, 0.1, 1)
  )


@pytest.mark.parametrize("chip, cores", [("TPU v4", 2), ("TPU v5 lite", 1)])
@pytest.mark.parametrize("relative", [Sinusoids(64), None])
def test_the_tpu_kernel_lowers_to_mosaic(chip, cores, relative):
  device = jax.sharding.AbstractDevice(chip, cores, "tpu")
  form = functools.partial(tpu_attention, interpret=False)
  arrays, cotangent, masks, dropout = operands(512, 512, 64, 0.1)
  arrays, cotangent = jax.tree.map(jnp.bfloat16, (arrays, cotangent))
  one_chip = jax.sharding.AbstractMesh((1, 1, 1), mesh.AXES, abstract_device=device)
  with jax.sharding.use_abstract_mesh(one_chip):
    step = jax.jit(functools.partial(both_ways, form, relative))
    lowered = step.trace(arrays, cotangent, masks, dropout).lower(lowering_platforms=("tpu",))
  assert lowered.as_text().count("@tpu_custom_call") == 2


def test_tiles_of_other_segments_and_of_padding_are_never_read():
  (query, key, value), _, _, _ = operands(256, 256, 16, 0, rows=1)
  segments = np.repeat([[1, 2, 2, 0]], 64, axis=1)
  want = reference_attention(query, key, value, segments, segments, Sinusoids(4))
  value[:, :64] = value[:, 192:] = np.nan  # A weight of 0 would not hide these.
  got = fused_attention(query, key, value, segments, segments, Sinusoids(4))
  np.testing.assert_allclose(got[:, 64:], want[:, 64:], atol=2e-5)


def test_xla_form_has_no_gather_and_no_pairwise_vectors():
  inputs = operands(37, 37, 8, 0.1)
  reference, portable = (
    jax.jit(functools.partial(both_ways, form, Sinusoids(4))).lower(*inputs).as_text()
    for form in (reference_attention, xla_attention)
  )
  for mark in ("gather", "37x37x8x"):
    assert mark in reference
    assert mark not in portable


def test_fused_form_per_shard_equals_the_unsharded_reference():
  inputs = operands(70, 70, 16, 0.3, rows=4, heads=4)
  want = both_ways(reference_attention, Sinusoids(4), *inputs)
  with jax.set_mesh(four_devices()):
    form = functools.partial(fused_attention, interpret=True)
    got = jax.jit(functools.partial(both_ways, form, Sinusoids(4)))(*jax.device_get(inputs))
  assert got[0].sharding.shard_shape(got[0].shape) == (2, 70, 2, 16)
  for ours, theirs in zip(got, want, strict=True):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("relative", [Sinusoids(64), Sinusoids(4), Sinusoids(None), None])
def test_fused_form_lowers_for_cuda_on_a_sharded_mesh(relative):
  abstract = eight_h100s()

  def shape(x):
    dtype = jnp.bfloat16 if x.dtype == np.float32 else x.dtype
    return jax.ShapeDtypeStruct(
      x.shape, dtype, sharding=NamedSharding(abstract, PartitionSpec(mesh.ROWS))
    )

  def gradients(arrays, cotangent, masks, dropout):
    form = functools.partial(fused_attention, interpret=False)
    return jax.vjp(lambda *x: form(*x, *masks, relative, dropout), *arrays)[1](cotangent)

  inputs = jax.tree.map(shape, operands(200, 200, 64, 0.1, rows=8, heads=4))
  with jax.sharding.use_abstract_mesh(abstract):
    text = jax.jit(gradients).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
  calls = [line for line in text.splitlines() if "custom_call" in line and "triton" in line]
  assert len(calls) == 3
  assert all("tensor<2x256x2x64xbf16>" in call for call in calls)  # One shard's rows and heads.


@pytest.fixture(scope="module")
def trial():
  return selection.attention_trial((2, 40, 2, 16), np.float32, Sinusoids(4), 0.1)


def test_start_up_check_refuses_a_kernel_that_does_not_compile(trial):
  def broken(*_):
    raise RuntimeError("no such instruction")

  verdict = selection.judge(trial, broken, xla_attention)
  assert not verdict.correct
  assert "no such instruction" in verdict.reason


def test_start_up_check_refuses_a_kernel_with_wrong_gradients(trial):
  def wrong(query, key, *rest):
    return xla_attention(query, jax.lax.stop_gradient(key), *rest)

  verdict = selection.judge(trial, wrong, xla_attention)
  assert not verdict.correct
  assert "differs" in verdict.reason


@pytest.mark.parametrize("times, fast", [([2.0, 1.0], False), ([1.0, 2.0], True)])
def test_start_up_check_takes_a_correct_kernel_only_if_no_slower(trial, monkeypatch, times, fast):
  clock = iter(times)
  monkeypatch.setattr(selection, "best_seconds", lambda _: next(clock))
  assert selection.judge(trial, fused_attention, xla_attention)[:2] == (True, fast)
