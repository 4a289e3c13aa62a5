"""The network as a short list of fused operations over numbered buffers."""
