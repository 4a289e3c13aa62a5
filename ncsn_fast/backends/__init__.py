"""What runs a plan: C++ on a CPU, Triton on a GPU, PyTorch anywhere."""
