"""The keys of every run."""

from plmx.config.setting import (
  BELOW_ONE,
  FRACTION,
  POSITIVE,
  Rule,
  Setting,
  at_least,
  one_of,
  own_or_one_of,
)

DEFAULT_STEPS, DEFAULT_RATE = 1000, 1e-4
_AXIS = Rule(lambda size: size == -1 or size >= 1, "at least 1, or -1 for the remaining devices")
_SEED = Rule(lambda seed: 0 <= seed < 2**32, "from 0 to 4294967295")

SETTINGS = {
  "task.kind": Setting(
    object, "pretrain", "What is learned: a built-in kind, or your own `plmx.Task`.", is_code=True
  ),
  "seed": Setting(int, 0, "Decides the weights, the order of rows, masks and dropout.", _SEED),
  "steps": Setting(
    int,
    None,
    "Optimizer steps. Unset: as many as `epochs` needs, or else 1,000. Raise it to train for "
    "longer.",
    at_least(1),
  ),
  "epochs": Setting(float, None, "Passes over the training rows. A set `steps` wins.", POSITIVE),
  "batch_size": Setting(int, 32, "Rows in a step, over all devices.", at_least(1)),
  "microbatch_size": Setting(
    int,
    0,
    "Rows per device per pass; the rest is accumulated. 0 picks the largest that fits.",
    at_least(0),
    may_change=True,
  ),
  "stop_at_step": Setting(
    int,
    None,
    "Save and exit at this step, with the schedule unchanged.",
    at_least(1),
    may_change=True,
  ),
  "log_every": Setting(
    int,
    50,
    "Steps between lines of metrics.jsonl, which hold the means over those steps.",
    at_least(1),
    may_change=True,
  ),
  "eval_every": Setting(
    int,
    None,
    "Steps between evaluations; 0 evaluates only at the end. Unset: an epoch in a run that has "
    "`epochs`, or else 1,000.",
    at_least(0),
    may_change=True,
  ),
  "early_stopping": Setting(
    int,
    None,
    "End the run once this many evaluations in a row have not beaten its best score.",
    at_least(1),
    may_change=True,
  ),
  "checkpoint_every": Setting(
    int, 1000, "Steps between checkpoints; 0 leaves it to the clock.", at_least(0), may_change=True
  ),
  "checkpoint_minutes": Setting(
    float, 15.0, "Also save when this long has passed; 0 never does.", at_least(0), may_change=True
  ),
  "keep_checkpoints": Setting(
    int, 2, "How many of the last checkpoints are kept.", at_least(1), may_change=True
  ),
  "keep_every": Setting(
    int, 0, "Also save and keep each step that is a multiple of this.", at_least(0), may_change=True
  ),
  "stall_minutes": Setting(
    float,
    30.0,
    "On several hosts, a compilation, step or save this long ends the job; 0 waits for ever.",
    at_least(0),
    may_change=True,
  ),
  "tracker": Setting(
    str,
    None,
    "Also send the settings and each logged step to Weights & Biases or MLflow.",
    one_of("wandb", "mlflow"),
    may_change=True,
  ),
  "profile_steps": Setting(
    int,
    0,
    "Trace this many steps, after the first of each start, into `tensorboard/`.",
    at_least(0),
    may_change=True,
  ),
  "deterministic": Setting(
    bool,
    False,
    "Use only GPU operations that repeat bit for bit. CPUs and TPUs always do.",
    may_change=True,
  ),
  "model.dtype": Setting(
    str,
    "auto",
    "The type of matrix products. Weights, softmax, norms and losses stay float32.",
    one_of("auto", "float32", "bfloat16", "float16"),
  ),
  "model.remat": Setting(
    str,
    "auto",
    "`layers` recomputes each layer in the backward pass; `auto` does so only if one "
    "row would not fit.",
    one_of("auto", "none", "layers"),
    may_change=True,
  ),
  "optimizer.name": Setting(
    object,
    "adamw",
    "`lamb_nezha` is the form in NEZHA's code; it needs far lower rates than `lamb`. Your own is a "
    "function from the schedule to an optax transformation.",
    own_or_one_of(
      "adamw", "stable_adamw", "muon", "lamb", "lamb_nezha", "sgd", "momentum", "adagrad", "rmsprop"
    ),
    is_code=True,
  ),
  "optimizer.learning_rate": Setting(
    float,
    None,
    "The peak rate. Unset: 1e-4, or in fine-tuning one that suits the width.",
    at_least(0),
  ),
  "optimizer.schedule": Setting(
    object,
    "linear",
    "How the rate falls to 0 after the warm-up. `sqrt` is 1 less the root of the progress, and "
    "`wsd` stays at the peak until a last, linear fall. Your own is a function from the step to "
    "the rate.",
    own_or_one_of("linear", "cosine", "sqrt", "constant", "wsd"),
    is_code=True,
  ),
  "optimizer.decay_fraction": Setting(
    float, 0.2, "For `wsd`: the share of `steps` in which the rate falls.", FRACTION
  ),
  "optimizer.warmup_steps": Setting(int, None, "Steps of linear warm-up.", at_least(0)),
  "optimizer.warmup_fraction": Setting(
    float, None, "The warm-up as a share of `steps`. With neither set, it is 0.1.", FRACTION
  ),
  "optimizer.weight_decay": Setting(
    float, 0.01, "Decoupled decay of everything but biases and norms.", at_least(0)
  ),
  "optimizer.layer_decay": Setting(
    float,
    1.0,
    "Each layer's rate is that of the layer above times this. The top layer and the head have the "
    "full rate, and the embeddings lie below the first layer.",
    FRACTION,
  ),
  "optimizer.clip_norm": Setting(
    float, 1.0, "Limit on the gradient's norm; 0 is none.", at_least(0)
  ),
  "optimizer.beta1": Setting(float, 0.9, "Decay of the gradient's average.", BELOW_ONE),
  "optimizer.beta2": Setting(float, 0.999, "Decay of the squared gradient's average.", BELOW_ONE),
  "optimizer.epsilon": Setting(float, 1e-6, "Guards the division by that average.", POSITIVE),
  "optimizer.bias_correction": Setting(
    bool, True, "For `adamw`. BERT's code has none, so its early steps are up to 6.6 times larger."
  ),
  "optimizer.muon_momentum": Setting(
    float, 0.95, "For `muon`: the decay of the matrices' momentum.", BELOW_ONE
  ),
  "optimizer.muon_scale": Setting(
    float,
    0.2,
    "For `muon`: the root mean square of a matrix's step, over the rate. AdamW's is about 0.2.",
    POSITIVE,
  ),
  "mesh.data": Setting(int, -1, "Devices that each hold all weights.", _AXIS, may_change=True),
  "mesh.fsdp": Setting(
    int,
    1,
    "Devices that split the rows, the weights and the optimizer state.",
    _AXIS,
    may_change=True,
  ),
  "mesh.tensor": Setting(
    int, 1, "Devices that split the heads and the MLP width.", _AXIS, may_change=True
  ),
}
