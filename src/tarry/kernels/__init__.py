"""Numba kernels for the CPU. The tests compare each with its PyTorch equivalent."""
