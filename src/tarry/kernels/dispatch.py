"""Decides between the native kernels and PyTorch, and marks the functions that have a kernel of their own."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    handle_torch_function,
    has_torch_function,
)
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

P = ParamSpec("P")
R = TypeVar("R")

_enabled = ContextVar("tarry_kernels", default=True)


class ObservingMode(TorchFunctionMode):
    """A mode that changes no result, so that the kernels may run under it."""


@contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    """`with use_kernels(False):` keeps this thread on the PyTorch path."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def kernels_allowed() -> bool:
    """Kernels cannot run while autograd, a compiler, autocast or any other mode needs to see each operation."""
    return (
        not torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and _enabled.get()
        and not torch.is_autocast_enabled("cpu")
        and not is_in_torch_dispatch_mode()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and all(isinstance(mode, DeviceContext | ObservingMode) for mode in _get_current_function_mode_stack())
    )


def is_plain(tensor: Tensor, types: Container[torch.dtype] = (torch.float32,)) -> bool:
    """Whether a kernel can read the tensor's storage directly. A tensor subclass may have no storage."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype in types


def has_storage(tensor: Tensor) -> bool:
    """FSDP and offloading free a tensor's storage, and leave its shape."""
    with torch._C.DisableTorchFunction():  # A recording must not see this.
        size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
        return size >= (tensor.nbytes if tensor.is_contiguous() else 1)


def primitive(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a TorchFunctionMode see `function` as one operation, so that it can be recorded as one kernel.

    The function's first argument must be a tensor.
    """

    @wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        if has_torch_function(args[:1]):
            return handle_torch_function(dispatch, args[:1], *args, **kwargs)
        return function(*args, **kwargs)

    return dispatch
