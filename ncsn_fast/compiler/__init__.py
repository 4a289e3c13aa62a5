"""From a recorded graph to a plan: fused operations, with plain PyTorch between them."""
