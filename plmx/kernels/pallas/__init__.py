"""Attention in Pallas: the TPU kernel, and a GPU kernel that competes with the Triton one."""
