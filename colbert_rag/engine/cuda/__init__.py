"""The compute backend for CUDA, on Triton kernels."""
