"""Numba kernels for the CPU. Each stands for a PyTorch operation, its twin in the tests."""
