"""Turns a recorded graph into a plan: fused operations, with plain PyTorch between them."""
