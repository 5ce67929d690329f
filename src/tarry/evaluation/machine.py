"""Reports the device's name, its memory bandwidth and the peak memory in use."""

import platform
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from tarry.kernels.isa import instruction_set

PROBE_BYTES = 1 << 28  # much larger than a processor's caches


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        name = next(iter(re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())), name)
    return f"{name} ({instruction_set().name}), {torch.get_num_threads()} threads"


def read_bandwidth(device: torch.device) -> float:
    """Returns the bytes read per second in the fastest of several sums over a large array."""
    values = torch.from_numpy(np.ones(PROBE_BYTES // 4, np.float32)).to(device)  # NumPy allocates with huge pages
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        float(values.sum())
        seconds.append(time.perf_counter() - start)
    return PROBE_BYTES / min(seconds)


def reset_peak_memory(device: torch.device) -> None:
    """Resets the peak on CUDA and on Linux. Elsewhere, it remains the peak since the process started."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # 5 resets the peak resident set size


def peak_memory(device: torch.device) -> int | None:
    """Returns the peak bytes of tensors on a CUDA device, and otherwise those of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    with suppress(ImportError):
        import resource  # Windows lacks this module

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return None
