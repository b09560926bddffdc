"""The kernels at large size, through NVIDIA's assembler. PLMX_TEST_GPUS names other GPUs."""

import functools
import os

import jax
import pytest

from plmx.config.topologies import GPUS
from plmx.kernels.dropout import AttentionDropout
from plmx.kernels.positions import Sinusoids
from plmx.kernels.xlnet import MaskInputs, Relative
from plmx.models import backends
from tests.kernels.devices import absent_gpus, load, lowered_for, need_gpu_compiler

Shape = jax.ShapeDtypeStruct


def vectors(length):
  return Shape((64, length, 16, 64), "bfloat16")


def bits(length):
  return Shape((64, 16, length), "uint32")


def both_ways(function, arrays, *rest):
  out, pullback = jax.vjp(lambda *x: function(*x, *rest), *arrays)
  return pullback(out)


def attention(relative=None, window=None, tuning="64-4-2-2"):
  def attend(query, key, value, segments, bits):
    dropout, form = AttentionDropout(bits, bits, 0.1), load("fused", tuning=tuning)
    return form(query, key, value, segments, segments, relative, dropout, window=window)

  return attend, [vectors(512)] * 3, Shape((64, 512), "int32"), bits(512)


def two_streams():
  def attend(query, key, value, relative, targets, mask, *bits):
    dropout = AttentionDropout(*bits, 0.1)
    return load("fused", "projected")(query, key, value, targets, mask, relative, dropout)

  relative = Relative(
    vectors(1408), *[Shape((16, 64), "float32")] * 3, Shape((2, 16, 64), "float32")
  )
  arrays, mask = (
    [vectors(597), vectors(896), vectors(896), relative],
    [Shape((64, 896), "int32")] * 3,
  )
  return attend, arrays, Shape((64, 85), "int32"), MaskInputs(*mask), bits(597), bits(896)


def rows():
  def apply(x, vector, keys):
    form = backends.fused_row_kernels()
    x = form.layer_norm(x, vector, vector, 1e-12, "bfloat16")
    normed, x = form.pre_norm(x, vector, vector, 1e-12)
    update = form.bias_and_gelu(form.bias_and_gelu(normed, vector, True), vector, False)
    update = form.bias_and_gelu(update, vector, False, (x, vector))
    return form.add_and_norm(x, update, vector, vector, vector, keys, 0.1, 1e-12)

  arrays = [Shape((64, 512, 1024), "float32"), Shape((1024,), "float32")]
  return apply, arrays, Shape((64, 512), "uint32")


CASES = {
  "bert": (attention(), 3),
  "window": (attention(window=64), 3),
  "nezha": (attention(Sinusoids(64)), 3),
  "unclipped": (attention(Sinusoids(None)), 3),
  "xlnet": (two_streams(), 8),
  "rows": (rows(), 12),
}


@pytest.fixture
def machine_code():
  need_gpu_compiler()
  from plmx.kernels.triton import machine_code

  return machine_code


def compiled(machine_code, gpu, function, *inputs):
  lowered = lowered_for(absent_gpus(gpu), functools.partial(both_ways, function), *inputs)
  return machine_code.kernels_of(lowered)


@pytest.mark.parametrize("gpu", os.environ.get("PLMX_TEST_GPUS", "h100").split(","))
@pytest.mark.parametrize("case", CASES)
def test_no_kernel_spills_in_a_loop_is_serialized_or_overflows(machine_code, gpu, case):
  kernels = compiled(machine_code, gpu, *CASES[case][0])
  print(*kernels, sep="\n")
  assert len(kernels) == CASES[case][1]
  for kernel in kernels:
    assert not kernel.spills_in_loops and not kernel.serialized, kernel
    assert kernel.shared_memory_bytes <= GPUS[gpu].shared_kib << 10, kernel
    if case != "rows":
      assert kernel.tensor_core_instructions and kernel.shared_memory_bytes, kernel
      assert kernel.loop_instructions, kernel


def test_a_kernel_with_too_few_registers_is_caught(machine_code, monkeypatch):
  assemble = machine_code._assemble
  monkeypatch.setattr(
    machine_code,
    "_assemble",
    lambda ptx: assemble(ptx.replace(".reqntid", ".maxnreg 112 .reqntid")),
  )
  kernel = max(compiled(machine_code, "h100", *attention()), key=lambda each: each.spills_in_loops)
  assert kernel.registers == 112 and kernel.spills_in_loops and kernel.serialized


def test_a_loop_is_found_wherever_it_jumps_back_and_a_wait_is_none(machine_code):
  code = """
    /*0000*/ STL [R1], R2 ;
  .L_x_0:
    /*0010*/ SYNCS.PHASECHK P0, [UR4] ;
    /*0020*/ @!P0 BRA `(.L_x_0) ;
  .L_x_1:
    /*0030*/ LDL R2, [R1] ;
    /*0040*/ @P1 BRA `(.L_x_2) ;
    /*0050*/ BRA `(.L_x_1) ;
  .L_x_2:
    /*0060*/ EXIT ;
  """
  assert machine_code.loops(code) == [["LDL", "BRA", "BRA"]]
