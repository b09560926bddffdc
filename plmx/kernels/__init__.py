"""Attention forms and dropout, in plain JAX and Pallas. Each fast path has a reference."""
