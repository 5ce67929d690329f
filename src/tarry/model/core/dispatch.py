"""Marks the functions that a recorder must see as one operation."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

FEW_TOKENS = 64  # up to here, a product waits for memory, and the kernels are ahead on any processor
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.int8)

_path = ContextVar("tarry_path", default="auto")


@contextmanager
def use_path(path: str) -> Iterator[None]:
    """auto, pytorch, or native: the kernels wherever they can run, even if PyTorch is thought to be faster."""
    token = _path.set(path)
    try:
        yield
    finally:
        _path.reset(token)


@contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    """`with use_kernels(False):` keeps this thread on the PyTorch path."""
    with use_path("auto" if enabled else "pytorch"):
        yield


def kernels_required() -> bool:
    return _path.get() == "native"


def is_plain(tensor: Tensor, types: Container[torch.dtype] = (torch.float32,)) -> bool:
    """Whether a kernel can read the storage directly. A subclass, such as a quantised weight, may have none."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype in types


def kernels_allowed() -> bool:
    """Not while autograd, a compiler, autocast or a counter of operations needs to see the work."""
    return (
        not torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and _path.get() != "pytorch"
        and not torch.is_autocast_enabled("cpu")
        and not is_in_torch_dispatch_mode()
    )


P = ParamSpec("P")
R = TypeVar("R")


def primitive(function: Callable[P, R]) -> Callable[P, R]:
    """Show `function` to a TorchFunctionMode whole, like one of PyTorch's own. Its first argument is a tensor."""

    @wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        if has_torch_function(args[:1]):
            return handle_torch_function(dispatch, args[:1], *args, **kwargs)
        return function(*args, **kwargs)

    return dispatch
