"""The kernels of ncsn_fast: Triton in the modules here, C++ in `_cpu`, CUDA in `cuda/`."""
