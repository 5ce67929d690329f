"""What the rest of the process must wait for while the executor runs: other launches, forks, and moving storages."""

import os
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

# One launch at a time: Numba's fallback threading layer aborts the process if two threads enter it, and a
# program's scratch memory is shared. A launch uses all cores anyway.
LOCK = threading.RLock()

# `share_memory_` and multiprocessing's queues call these. They free a storage's memory even while it is referenced.
MOVING_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_")

moves = 0  # how many times a storage has moved to shared memory
is_forked = False


@cache
def install_hooks() -> None:
    for name in MOVING_METHODS:
        setattr(torch.UntypedStorage, name, _between_launches(getattr(torch.UntypedStorage, name)))
    if hasattr(os, "register_at_fork"):  # Windows cannot fork.
        os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_after_fork)


def _between_launches(move: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(move)
    def locked(*arguments: Any) -> Any:
        global moves
        with LOCK:
            moves += 1
            return move(*arguments)

    return locked


def _after_fork() -> None:
    """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
    global is_forked
    is_forked = True
    torch.set_num_threads(1)
    LOCK.release()
