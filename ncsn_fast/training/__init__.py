"""Training a score network, and picking a run up where it stopped."""
