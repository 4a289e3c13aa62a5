"""What the tests and the benchmarks share: networks as users have them, and their workloads."""
