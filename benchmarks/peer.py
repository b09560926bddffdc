"""Times a training step of a Hugging Face model, set up to be as fast as we know how.

On a GPU it gets bfloat16, `torch.compile` on each block and on the head, a fused optimizer, rows
that are already on the device and have no padding, and a head on the predicted positions only.
The one argument is a JSON object of `Job`'s fields.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.functional import cross_entropy

ON_GPU = torch.cuda.is_available()


class Job(NamedTuple):
  model: dict[str, Any]  # plmx's `model.*` settings.
  data: dict[str, Any]  # And its `data.*` settings.
  batch_size: int
  steps: int


class Peer(NamedTuple):
  model: torch.nn.Module
  blocks: torch.nn.ModuleList
  loss: Callable[[], torch.Tensor]


def masked_lm(job: Job) -> Peer:
  sizes, rows, length = job.model, job.batch_size, job.data["seq_len"]
  family = sizes["encoder"].capitalize()
  config = getattr(transformers, f"{family}Config")(
    vocab_size=sizes["vocab_size"],
    hidden_size=sizes["hidden_size"],
    num_hidden_layers=sizes["num_layers"],
    num_attention_heads=sizes["num_heads"],
    intermediate_size=sizes["mlp_size"],
    hidden_dropout_prob=sizes["dropout"],
    attention_probs_dropout_prob=sizes["attention_dropout"],
  )
  model = getattr(transformers, f"{family}ForPreTraining")(config)
  ids = torch.randint(config.vocab_size, (rows, length))
  types = torch.randint(2, (rows, length)).sort().values
  places = torch.randint(length, (rows, math.ceil(job.data["mask_rate"] * length)))
  targets, labels = ids.gather(1, places), torch.randint(2, (rows,))

  @torch.compile(disable=not ON_GPU)
  def head(states: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
    words, pairs = model.cls(states.take_along_dim(places[..., None], dim=1), pooled)
    return cross_entropy(words.flatten(0, 1), targets.flatten()) + cross_entropy(pairs, labels)

  def loss() -> torch.Tensor:
    return head(*model.base_model(ids, token_type_ids=types)[:2])

  return Peer(model, model.base_model.encoder.layer, loss)


def permutation_lm(job: Job) -> Peer:
  sizes, rows, length = job.model, job.batch_size, job.data["seq_len"]
  config = transformers.XLNetConfig(
    vocab_size=sizes["vocab_size"],
    d_model=sizes["hidden_size"],
    n_layer=sizes["num_layers"],
    n_head=sizes["num_heads"],
    d_inner=sizes["mlp_size"],
    dropout=sizes["dropout"],
    reuse_len=job.data["reuse_len"] or length // 2,
    mem_len=job.data["memory_len"] or length * 3 // 4,
  )
  model = transformers.XLNetLMHeadModel(config)
  ids = torch.randint(config.vocab_size, (rows, length))
  places = torch.randint(length, (rows, round(job.data["mask_rate"] * length)))
  inputs = {
    "token_type_ids": torch.randint(3, (rows, length)).sort().values,
    "perm_mask": (torch.rand(rows, length, length) < job.data["mask_rate"]).float(),
    "target_mapping": torch.eye(length)[places],
    "labels": ids.gather(1, places),
  }
  memory = list(torch.zeros(config.n_layer, config.mem_len, rows, config.d_model))

  def loss() -> torch.Tensor:
    out = model(ids, mems=memory, use_mems=True, **inputs)
    memory[:] = out.mems
    return out.loss

  return Peer(model, model.transformer.layer, loss)


PEERS = {"bert": masked_lm, "nezha": masked_lm, "xlnet": permutation_lm}


def time_steps(job: Job) -> dict[str, Any]:
  torch.set_default_device("cuda" if ON_GPU else "cpu")
  torch.set_float32_matmul_precision("high")
  peer = PEERS[job.model["encoder"]](job)
  peer.model.to(torch.get_default_device())  # XLNet makes one tensor on the CPU regardless.
  for block in peer.blocks if ON_GPU else ():
    block.compile(dynamic=False)
  optimizer = torch.optim.AdamW(peer.model.train().parameters(), lr=1e-5, fused=True)

  def run(steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
      with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
        loss = peer.loss()
      loss.backward()
      torch.nn.utils.clip_grad_norm_(peer.model.parameters(), 1.0)
      optimizer.step()
      optimizer.zero_grad()
    loss.item()  # Waits for the device.
    return time.perf_counter() - start

  compile_seconds = run(3)
  return {
    "sequences_per_second": job.steps * job.batch_size / run(job.steps),
    "peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None,
    "compile_seconds": compile_seconds,
    "batch_size": job.batch_size,
    "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
  }


if __name__ == "__main__":
  print(json.dumps(time_steps(Job(**json.loads(sys.argv[1])))))
