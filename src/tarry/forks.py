"""Tells a forked process from its parent."""

import os

_first_process = os.getpid()


def is_forked() -> bool:
    """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
    return os.getpid() != _first_process
