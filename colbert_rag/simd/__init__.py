"""numba intrinsics and packed arrays, for the CPU kernels."""
