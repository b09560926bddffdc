"""Saves what tiny Hugging Face models compute. Run with transformers 4.41.2: OUTPUT_FOLDER."""

import sys

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

SIZES = {
  "vocab_size": 50,
  "hidden_size": 32,
  "num_hidden_layers": 2,
  "num_attention_heads": 4,
  "intermediate_size": 48,
  "max_position_embeddings": 24,
}


def record(model, path, embedding_scale=1.0):
  torch.manual_seed(0)
  with torch.no_grad():  # At the usual initial scale, a wrong GELU or position term would pass.
    for name, weight in model.named_parameters():
      weight.normal_(1.0 if name.endswith("LayerNorm.weight") else 0.0, 0.2)
      weight *= embedding_scale if name.endswith("_embeddings.weight") else 1
  mask = (torch.arange(20) < torch.tensor([[20], [13], [7]])).long()
  ids = torch.where(mask > 0, torch.randint(2, 50, (3, 20)), model.config.pad_token_id)
  types = (torch.arange(20) >= 5) * mask * (model.config.type_vocab_size - 1)
  targets, labels = torch.randint(0, 50, (3, 20)), torch.tensor([0, 1, 1])
  out = model.eval()(ids, attention_mask=mask, token_type_ids=types, output_hidden_states=True)
  results = {"states": out.hidden_states[-1], "word_logits": out[0]}
  loss = cross_entropy(out[0][mask > 0], targets[mask > 0])
  if "seq_relationship_logits" in out:
    results["pair_logits"] = out.seq_relationship_logits
    results["pooled"] = model.base_model.pooler(out.hidden_states[-1])
    loss = loss + cross_entropy(out.seq_relationship_logits, labels)
  loss.backward()
  arrays = {"ids": ids, "mask": mask, "types": types, "targets": targets, "labels": labels}
  for name, weight in model.named_parameters():
    arrays |= {f"weight/{name}": weight, f"gradient/{name}": weight.grad}
  np.savez(path, **{name: x.detach().numpy() for name, x in (arrays | results).items()})


if __name__ == "__main__":
  t, folder = transformers, sys.argv[1]
  record(t.BertForPreTraining(t.BertConfig(**SIZES)), f"{folder}/bert")
  record(t.BertForPreTraining(t.BertConfig(**SIZES)), f"{folder}/faint", embedding_scale=1e-3)
  record(t.BertForPreTraining(t.BertConfig(**SIZES, hidden_act="gelu_new")), f"{folder}/tanh")
  record(t.NezhaForPreTraining(t.NezhaConfig(**SIZES, max_relative_position=4)), f"{folder}/nezha")
  roberta = t.RobertaConfig(**SIZES, type_vocab_size=1, layer_norm_eps=1e-5)
  record(t.RobertaForMaskedLM(roberta), f"{folder}/roberta")
