"""One run of a recipe in finetune_recipes.json, which finetune_peer.py runs in transformers.

python -m benchmarks.finetune TASK DATA_FOLDER SEED
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import plmx

RECIPES = json.loads(Path(__file__).with_name("finetune_recipes.json").read_text())


def main(task, folder, seed):
  recipe, start = RECIPES[task], time.process_time()
  config = plmx.get_config(f"finetune:{recipe['kind']}")
  config.init_from = "google/bert_uncased_L-2_H-128_A-2"
  config.data.path, config.data.eval_path = (f"{folder}/{recipe[key]}" for key in ("train", "dev"))
  config.data.seq_len, config.data.window_overlap = recipe["seq_len"], recipe.get("window_overlap")
  config.model.dropout = config.model.attention_dropout = recipe.get("dropout", 0.1)
  config.optimizer.learning_rate = recipe["learning_rate"]
  config.seed, config.epochs, config.batch_size = int(seed), recipe["epochs"], recipe["batch_size"]
  config.eval_every, config.task.metric = 0, "last"  # The peer does not choose on dev either.
  config.data.drop_overlap, config.task.max_answer_tokens = False, 30  # As in the peer.
  with tempfile.TemporaryDirectory() as workdir:
    scores = {key.removeprefix("eval/"): x for key, x in plmx.run(config, workdir).items()}
  seconds = time.process_time() - start
  print(json.dumps({"task": task, "seed": int(seed), **scores, "cpu_seconds": seconds}))


if __name__ == "__main__":
  main(*sys.argv[1:])
