"""Flax Linen modules: one block, the encoders and their heads."""
