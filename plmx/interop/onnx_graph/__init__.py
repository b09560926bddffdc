"""Turns a traced JAX function into an ONNX graph, so that an encoder needs no code to export.

The ready-made converter, jax2onnx, patches JAX's functions while it traces and cannot leave the
length free. An encoder uses few primitives, and each is a few lines here.
"""
