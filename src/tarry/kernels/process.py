"""Lets threads and forked processes share the executor."""

import os
import threading

# One launch at a time: Numba's fallback threading layer aborts the process if two threads enter it, and a
# program's scratch memory is shared. A launch uses all cores anyway.
LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):  # A child must not inherit the lock from a thread that it does not have.
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
