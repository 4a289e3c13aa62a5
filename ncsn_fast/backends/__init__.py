"""The back ends, which run plans: C++ on a CPU, Triton on a GPU, and PyTorch anywhere."""
