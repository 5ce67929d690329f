"""Decoding without Python in the loop.

The decoder's own PyTorch code runs once under a recorder, which writes each operation down as an
instruction for the native executor. So no method has a second implementation, but for the ordered mixers' steps.
"""
