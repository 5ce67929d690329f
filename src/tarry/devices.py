"""Where to compute, and in which type."""

import torch

from tarry.errors import TarryError, first_line


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is CUDA, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error).split(". ")[0]
        raise TarryError(f"cannot use the device {str(name)!r} ({cause}); try auto or cpu") from error


def bfloat16_pays(device: torch.device) -> bool:
    """Most CPUs emulate bfloat16 products, several times slower than they do float32 ones."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
