"""What a step of training costs in work and memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.training.optimizer import Optimizer
from tarry.training.settings import StepSettings

PASSES_IN_A_STEP = 3  # the backward pass costs about two forward ones


@contextmanager
def kept_tensors() -> Iterator[dict[int, int]]:
    """The bytes that are kept for a backward pass, by address."""
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield kept


def weight_memory(model: Model, run: StepSettings, pretrained: bool, processes: int) -> dict[str, int]:
    """Bytes in each process. Under FSDP a process holds whole weights and gradients, and also its shard of them."""
    weights, state = sum(own.nbytes for own in model.parameters()), Optimizer(model, run, pretrained).state_bytes()
    if run.parallel == "fsdp" and processes > 1:
        weights, state = weights + weights // processes, state // processes
    return {"weights": weights, "gradients": weights, "optimizer": state}
