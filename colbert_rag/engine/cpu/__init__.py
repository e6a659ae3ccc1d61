"""The compute backend for CPUs, on numba kernels."""
