"""Devices: which to compute on and in which type, and their random generators."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from tarry.errors import TarryError, first_line
from tarry.forks import is_forked

P = ParamSpec("P")
R = TypeVar("R")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is CUDA or else the CPU. It is never MPS, where Tarry's kernels do not run."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error).split(". ")[0]
        raise TarryError(f"cannot use the device {str(name)!r} ({cause}); try auto or cpu") from error


def with_standard_defaults(function: Callable[P, R]) -> Callable[P, R]:
    """Runs a function with the CPU and float32 as PyTorch's defaults, whatever its caller has set.

    In a forked process it runs on one thread, since the parent's are gone.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        dtype, threads = torch.get_default_dtype(), torch.get_num_threads() if is_forked() else 1
        if dtype == torch.float32 and threads == 1 and not torch._C._len_torch_function_stack():
            return function(*args, **kwargs)
        with ExitStack() as restore:
            if threads > 1:
                restore.callback(torch.set_num_threads, threads)
                torch.set_num_threads(1)
            if dtype != torch.float32:
                restore.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(torch.float32)
            if not torch.empty(0).is_cpu:
                restore.enter_context(torch.device("cpu"))
            return function(*args, **kwargs)

    return call


def with_autograd(function: Callable[P, R]) -> Callable[P, R]:
    """`with_standard_defaults` for a function that trains, which its caller's `no_grad` or autocast must not reach."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return with_standard_defaults(call)


def prefers_bfloat16(device: torch.device) -> bool:
    """Whether a whole model should be bfloat16. On a CPU its activations stay float32, for the kernels."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a small tensor to a device. On CUDA, the host does not wait for the work that is already queued."""
    return tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned())


def fork_generators(device: torch.device) -> AbstractContextManager[None]:
    """On exit, restores the generators that `seed_generators` changes."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seeds the CPU and this device alone, where `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
