"""When native kernels may stand in for PyTorch."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

FEW_TOKENS = 64  # up to here, a product waits for memory, and the kernels are ahead on any processor
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.int8)

_enabled = ContextVar("tarry_kernels", default=True)


@contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    """`with use_kernels(False):` keeps this thread on the PyTorch path."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def is_plain(tensor: Tensor, types: Container[torch.dtype] = (torch.float32,)) -> bool:
    """Whether a kernel can read the storage directly. A subclass, such as a quantised weight, may have none."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype in types


def kernels_allowed() -> bool:
    """Not while autograd, a compiler, autocast or a counter of operations needs to see the work."""
    return (
        not torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and _enabled.get()
        and not torch.is_autocast_enabled("cpu")
        and not is_in_torch_dispatch_mode()
    )
