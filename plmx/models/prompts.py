"""PromCSE's soft prompts (arXiv 2203.06875). They take the positions before a row's tokens."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from plmx.kernels.dropout import dropout
from plmx.models.config import EncoderConfig
from plmx.models.layers import Prefix, Site, TokenKeys, derive


class Prompts(nn.Module):
  config: EncoderConfig

  def setup(self) -> None:
    cfg = self.config
    assert cfg.prompts
    # Entry 2n of the second axis holds layer n's keys, and the next its values.
    entries = {"deep": 2 * cfg.num_layers, "shared": 2, "input": 1}[cfg.prompts.layout]
    shape = (cfg.prompts.length, entries, cfg.hidden_size)
    self.table = self.param("table", nn.initializers.normal(cfg.init_std), shape)

  def words(self) -> Float[Array, "P D"]:
    return self.table[:, 0]

  def prefix(self, layer: int, rows: int, keys: TokenKeys) -> Prefix:
    """With `keys` for the prompts' positions, each row drops out its own."""
    length, entries, width = self.table.shape
    both = self.table[:, 2 * layer % entries :][:, :2].reshape(length, 2 * width)
    both = jnp.broadcast_to(both, (rows, *both.shape))
    both = dropout(both, self.config.dropout, derive(keys, Site.PROMPTS)).astype(self.config.dtype)
    return Prefix(both[..., :width], both[..., width:], keys)
