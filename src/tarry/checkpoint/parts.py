"""Loads a decoder without its matrices, which are then read a few at a time."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

from tarry.checkpoint import adapter
from tarry.checkpoint.loading import checked_files, describe_source, read_tokenizer
from tarry.checkpoint.model import new_model
from tarry.checkpoint.tensors import state_with_matrices
from tarry.formats import FORMATS
from tarry.formats.floats.matrix import Float32Matrix
from tarry.formats.lowbit.matrix import LowBitMatrix
from tarry.formats.matrix import Matrix
from tarry.model.core.layers import allocate_matrices, matrices
from tarry.model.plain.module import refuse_plain

CPU = torch.device("cpu")


class ModelInParts:
    """The matrices of `model` are low-bit ones that hold nothing yet, and so take no memory."""

    def __init__(self, source: str | Path, purpose: str) -> None:
        self.stored = describe_source(source)
        refuse_plain(self.stored.config, purpose)
        folder, self.files = checked_files(self.stored)
        self.model = new_model(self.files.config, read_tokenizer(self.stored, folder)).eval().requires_grad_(False)
        allocate_matrices(self.model, LowBitMatrix, CPU)
        self._read({name for name, x in state_with_matrices(self.model).items() if not isinstance(x, Matrix)})

    @property
    def paths(self) -> list[Path]:
        """The files of its weights."""
        return (self.stored.gguf or self.files).paths

    @contextmanager
    def exact(self, *modules: nn.Module) -> Iterator[None]:
        """Meanwhile, the matrices of these modules have their stored values, in float32."""
        part = nn.ModuleList(modules)
        allocate_matrices(part, Float32Matrix, CPU)
        weights = {layer.weight.requires_grad_(False) for _, layer in matrices(part)}
        self._read({name for name, weight in self.model.named_parameters() if weight in weights})
        del weights
        yield
        allocate_matrices(part, LowBitMatrix, CPU)
        self.model.native.reset()  # After a call of the model, it would keep the exact weights in memory.

    def exact_ends(self) -> AbstractContextManager[None]:
        """The matrices that are in no block."""
        return self.exact(self.model.embedding, self.model.head, self.model.depth)

    @contextmanager
    def exact_on_demand(self) -> Iterator[None]:
        """Meanwhile, a block is exact from when any of its modules is called until one of another block is."""
        current: list[nn.Module] = []

        def enter(block: nn.Module, *_: object) -> None:
            if current != [block]:
                held.close()
                held.enter_context(self.exact(block))
                current[:] = [block]

        with ExitStack() as hooks, ExitStack() as held:
            for block in self.model.blocks:
                for module in block.modules():
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, block)))
            yield

    def checksum(self) -> str:
        """Of every byte of the weights, any adapter and the tokenizer."""
        lora, tokenizer = self.stored.adapter, self.model.tokenizer
        digest = hashlib.sha256(b"".join(x for _, x in sorted(tokenizer.files.items())) if tokenizer else b"")
        adapters = (
            [lora.folder / name for name in (adapter.CONFIG, adapter.WEIGHTS, adapter.THRESHOLDS)] if lora else []
        )
        for path in filter(Path.exists, [*self.paths, *adapters]):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()[:16]

    def _read(self, names: set[str]) -> None:
        state, quantized = state_with_matrices(self.model), FORMATS.get(self.stored.quantized or "")
        self.files.fill({name: state[name] for name in names}, quantized, True, None, skipped=state.keys() - names)
