"""numba kernels, for the CPU backend and for the steps that run on the host with any backend."""
