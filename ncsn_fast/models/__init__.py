"""NCSN and NCSNv2 in plain PyTorch, under the official state-dict names."""
