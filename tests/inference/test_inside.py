"""Each layer's states and attention, beside transformers'."""

import numpy as np
import pytest

import plmx
from plmx.interop.export import export
from tests import support
from tests.interop import toys

TEXT = "a b c d e f g"


@pytest.mark.parametrize("encoder", ["bert", "modernbert", "deberta", "xlnet"])
def test_states_and_maps_are_those_of_transformers(encoder, tmp_path):
  torch, transformers = support.need("torch"), support.need("transformers")
  window = {"window": 2} if encoder == "modernbert" else {}
  export(toys.model(toys.HEADS["none"], encoder=encoder, num_layers=2, **window), "hf", tmp_path)
  model = plmx.load(tmp_path)
  ids = np.array(model.tokenize([TEXT]))
  theirs = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="eager")
  types = {"token_type_ids": torch.tensor(0 * ids)} if encoder == "xlnet" else {}
  with torch.no_grad():
    want = theirs(torch.tensor(ids), output_hidden_states=True, output_attentions=True, **types)
  states = model.hidden_states(ids, layers="all")
  np.testing.assert_allclose(states, np.stack(want.hidden_states), atol=1e-5)
  maps = model.attention_maps(TEXT)
  assert maps["tokens"] == ["[CLS]", *TEXT.split(), "[SEP]"]
  np.testing.assert_allclose(maps["weights"], np.concatenate(want.attentions), atol=1e-5)
  if encoder == "bert":
    np.testing.assert_allclose(model.hidden_states(ids, layers=1), states[1], atol=1e-6)
    np.testing.assert_allclose(model.hidden_states(ids, layers=[-1, 0]), states[[2, 0]], atol=1e-6)
    for wrong in (3, "last", [], 0.5):
      with pytest.raises(plmx.Error, match="numbers from 0 to 2"):
        model.hidden_states(ids, layers=wrong)
