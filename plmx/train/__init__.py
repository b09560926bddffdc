"""The one trainer: a step, a loop, optimizers, sharding, checkpoints and metric writers."""
