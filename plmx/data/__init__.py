"""Tokenizers, the corpus store and the samplers. NumPy only: nothing here imports JAX."""
