"""The score networks in plain PyTorch. NCSN and NCSNv2 keep the official state-dict names."""
