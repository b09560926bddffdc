"""DeBERTa under training's forms. Its parity is in tests/interop."""

import dataclasses

import jax
import numpy as np
import pytest

import plmx
from plmx.data.packing import plan_places
from plmx.models.config import EncoderConfig
from plmx.models.encoder import make_encoder
from plmx.models.layers import Tokens
from tests.kernels.devices import four_devices

SIZES = {"vocab_size": 20, "num_layers": 3, "hidden_size": 8, "num_heads": 2, "mlp_size": 8}
V2 = EncoderConfig(
  encoder="deberta", distance_buckets=4, longest_distance=9, convolution=3, init_std=0.5, **SIZES
)


def test_packed_scanned_and_sharded_it_gives_the_same_states():
  is_real = np.arange(24) < np.array([24, 5, 7, 11, 2, 3, 1, 9])[:, None]
  ids = np.random.default_rng(0).integers(20, size=is_real.shape)
  plain = Tokens(ids, 0 * ids, is_real.astype(int), 0 * ids + np.arange(24))
  places = plan_places(is_real, 4).reshape(8, -1)
  assert places.shape[1] < 4
  keys = np.arange(8, dtype=np.uint32)
  params = jax.jit(make_encoder(V2).init)(jax.random.key(0), plain)
  want = jax.jit(make_encoder(V2).apply)(params, plain, keys)[-1]
  scanned = make_encoder(dataclasses.replace(V2, layer_loop="scan", remat="layers"))
  with jax.set_mesh(four_devices()):
    got = jax.jit(scanned.apply)(jax.device_get(params), plain._replace(packed_places=places), keys)
  np.testing.assert_allclose(np.asarray(got[-1])[is_real], want[is_real], atol=1e-5)


@pytest.mark.parametrize(
  "changes, words",
  [({"encoder": "bert"}, "has no convolution"), ({"longest_distance": 3}, "would be empty")],
)
def test_settings_that_make_no_model_are_refused(changes, words):
  with pytest.raises(plmx.Error, match=words):
    dataclasses.replace(V2, **changes)
