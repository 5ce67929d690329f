"""Runs the decoder with no Python in the loop.

As in `torch.jit.trace`, the decoder's own PyTorch code runs once on an example, and a recorder turns each operation
into an instruction for the executor in `tarry.kernels`. So a method needs no second implementation.
"""
