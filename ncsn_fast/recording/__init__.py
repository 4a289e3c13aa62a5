"""Records what a module's `forward` computes as a graph, and the Python state that it read."""
